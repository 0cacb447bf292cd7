//! A Redis connection with no socket, for the simulator.

use std::collections::VecDeque;
use std::io::{IoSlice, Read};

use super::client::Client;
use super::output::USUAL_BACKLOG;
use super::session::RespSession;
use super::{Host, RedisSettings};
use crate::{ConnectionId, Fetch, Sink};
use nvmerail_proto::config::ShardAssignment;
use nvmerail_proto::wire::Reply;
use nvmerail_sys::memory::Slice;

pub struct MemoryConnection {
    host: Host,
    session: RespSession,
}

impl MemoryConnection {
    pub fn new(id: ConnectionId, assignment: ShardAssignment, settings: RedisSettings) -> Self {
        let (host, address) = (Host { assignment, settings }, ([127, 0, 0, 1], 1).into());
        Self { session: RespSession::new(id, Client::new(address, address, &host)), host }
    }

    /// Takes up to `most` bytes of `stream`, and acts on what it has.
    pub fn receive(&mut self, stream: &mut VecDeque<u8>, most: usize, sink: &mut dyn Sink) {
        let mut read = |into: &mut [u8]| stream.take(most as u64).read(into);
        match self.session.open_upload() {
            Some(upload) => drop(read(upload.unfilled()).map(|count| upload.note_filled(count, sink))),
            None => drop(self.session.input.fill(0, read)),
        }
        self.host.assignment.clone_from(sink.assignment());
        self.session.advance(&self.host, USUAL_BACKLOG, sink);
    }

    /// Adds up to `most` bytes of replies to `stream`.
    pub fn send(&mut self, stream: &mut Vec<u8>, most: usize) {
        let before = stream.len();
        drop(self.session.output.write(|parts: &[IoSlice<'_>]| {
            parts
                .iter()
                .for_each(|part| stream.extend(&part[..part.len().min(most - (stream.len() - before))]));
            Ok(stream.len() - before)
        }));
    }

    pub fn on_reply(&mut self, reply: &Reply<'_>, payload: Option<Slice>) {
        self.session.on_reply_from(&self.host, reply, payload);
    }

    pub fn on_fetch(&mut self, fetch: Fetch) {
        self.session.on_fetch(fetch);
    }

    pub fn close(mut self, sink: &mut dyn Sink) {
        self.session.end(sink);
    }
}
