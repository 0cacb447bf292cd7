//! The worker's record of each client connection. It outlives the connection until its requests end.

use slab::Slab;

use crate::memory::Account;
use crate::transport::{ConnectionId, PeerId};

pub struct Peer {
    pub transport: usize,
    /// `None` once it has closed.
    pub connection: Option<ConnectionId>,
    pub account: Account,
    requests: usize,
}

#[derive(Default)]
pub struct Peers(Slab<Peer>);

impl Peers {
    pub fn open(&mut self, transport: usize, connection: ConnectionId) -> PeerId {
        PeerId(self.0.insert(Peer {
            transport,
            connection: Some(connection),
            account: Account::default(),
            requests: 0,
        }))
    }

    pub fn get(&self, peer: PeerId) -> &Peer {
        &self.0[peer.0]
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn request_began(&mut self, peer: PeerId) {
        self.0[peer.0].requests += 1;
    }

    pub fn request_ended(&mut self, peer: PeerId) {
        self.0[peer.0].requests -= 1;
        self.forget_if_done(peer);
    }

    pub fn close(&mut self, peer: PeerId) {
        self.0[peer.0].connection = None;
        self.forget_if_done(peer);
    }

    fn forget_if_done(&mut self, peer: PeerId) {
        if self.get(peer).connection.is_none() && self.get(peer).requests == 0 {
            self.0.remove(peer.0);
        }
    }

    /// Starts every account anew, since a failed drive may keep buffers for as long as it likes.
    pub fn forgive(&mut self) {
        self.0.iter_mut().for_each(|(_, peer)| peer.account = Account::default());
    }

    pub fn hold_nothing(&self) -> bool {
        self.0.iter().all(|(_, peer)| peer.account.held() == 0)
    }
}
