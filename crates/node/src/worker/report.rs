//! Replies that need no drive: listings, the status, the map and probes.

use std::sync::LazyLock;

use super::context::Context;
use super::message::Answer;
use super::slot::{Caller, Resource};
use nvmerail_proto::checksum::crc32c;
use nvmerail_proto::limits::{BLOCK, CHUNK};
use nvmerail_proto::wire::{Piece, Reply, Status};
use nvmerail_store::ListRoom;
use nvmerail_sys::memory::Buf;

/// A reply whose payload the node makes up itself.
pub enum Report {
    List {
        prefix: Box<[u8]>,
        cursor: u64,
        room: ListRoom,
    },
    Status {
        capacity: usize,
    },
    Map {
        capacity: usize,
    },
    /// Made by another thread.
    Document {
        bytes: Vec<u8>,
        capacity: usize,
    },
    /// Whole blocks of one byte.
    Probe {
        len: usize,
    },
}

impl Report {
    pub fn send(&self, caller: &Caller, cx: &mut Context) -> Result<(), Resource> {
        let capacity = match self {
            Self::List { room, .. } => room.bytes,
            Self::Status { capacity } | Self::Map { capacity } | Self::Document { capacity, .. } => {
                CHUNK.min(*capacity)
            }
            Self::Probe { len } => *len,
        };
        let mut buf = cx.take(caller, None, capacity)?;
        let mut bytes = Vec::new();
        let size = match self {
            Self::List { prefix, cursor, room } => cx.shared.shard.list(prefix, *cursor, *room, &mut bytes),
            Self::Status { .. } => serde_json::to_writer(&mut bytes, &cx.shared.status())
                .map(|()| bytes.len() as u64)
                .map_err(|error| Status::Io.because(error.to_string())),
            Self::Map { .. } => {
                bytes = cx.shared.assignment.map.encode();
                Ok(bytes.len() as u64)
            }
            Self::Document { bytes: made, .. } => {
                bytes.clone_from(made);
                Ok(bytes.len() as u64)
            }
            Self::Probe { .. } => {
                send_probe(buf, caller, cx);
                return Ok(());
            }
        };
        match size {
            Err(failure) => cx.answer(caller, &Answer::from(failure)),
            Ok(_) if bytes.len() > capacity => {
                cx.answer(
                    caller,
                    &Answer { status: Status::BufferTooSmall, size: bytes.len(), ..Answer::default() },
                );
            }
            Ok(size) => {
                buf[..bytes.len()].copy_from_slice(&bytes);
                let reply = Reply { id: caller.id, size, piece: Piece::of(0, &bytes), ..Reply::default() };
                cx.send(caller, &reply, Some(buf.slice(0..bytes.len())));
            }
        }
        Ok(())
    }
}

fn send_probe(mut buf: Buf, caller: &Caller, cx: &mut Context) {
    const FILLER: u8 = 0x5a;
    static CRC: LazyLock<u32> = LazyLock::new(|| crc32c(&vec![FILLER; BLOCK]));
    // The buffer still holds someone's value.
    buf.fill(FILLER);
    let len = buf.len();
    let piece =
        Piece { offset: 0, len, first_block: BLOCK, crcs: std::iter::repeat_n(*CRC, len / BLOCK).collect() };
    cx.send(
        caller,
        &Reply { id: caller.id, size: len as u64, piece, ..Reply::default() },
        Some(buf.slice(0..len)),
    );
}
