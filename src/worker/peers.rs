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
pub struct Peers {
    all: Slab<Peer>,
    /// How many have requests.
    active: usize,
}

impl Peers {
    pub fn open(&mut self, transport: usize, connection: ConnectionId) -> PeerId {
        PeerId(self.all.insert(Peer {
            transport,
            connection: Some(connection),
            account: Account::default(),
            requests: 0,
        }))
    }

    pub fn get(&self, peer: PeerId) -> &Peer {
        &self.all[peer.0]
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn active(&self) -> usize {
        self.active
    }

    pub fn request_began(&mut self, peer: PeerId) {
        self.active += usize::from(self.get(peer).requests == 0);
        self.all[peer.0].requests += 1;
    }

    pub fn request_ended(&mut self, peer: PeerId) {
        self.all[peer.0].requests -= 1;
        self.active -= usize::from(self.get(peer).requests == 0);
        self.forget_if_done(peer);
    }

    pub fn close(&mut self, peer: PeerId) {
        self.all[peer.0].connection = None;
        self.forget_if_done(peer);
    }

    fn forget_if_done(&mut self, peer: PeerId) {
        if self.get(peer).connection.is_none() && self.get(peer).requests == 0 {
            self.all.remove(peer.0);
        }
    }

    /// Starts every account anew, since a failed drive may keep buffers for as long as it likes.
    pub fn forgive(&mut self) {
        self.all.iter_mut().for_each(|(_, peer)| peer.account = Account::default());
    }

    pub fn hold_nothing(&self) -> bool {
        self.all.iter().all(|(_, peer)| peer.account.held() == 0)
    }
}
