//! What each transport gives a shard's frontend.

use std::net::SocketAddr;

use crate::{Binding, HandshakeConfig, ListenError, Transport};
use nvmerail_sys::host::wake::Watch;
use nvmerail_sys::memory::Arena;

/// One listener. It passes each new client to a worker.
pub trait Acceptor: Send {
    /// With the port that it really got.
    fn local(&self) -> SocketAddr;

    /// Why it takes no clients for now, as of the last [`accept`](Self::accept).
    fn fault(&self) -> Option<String>;

    /// Does what can be done without waiting.
    fn accept(&mut self);

    fn watch<'a>(&'a self, watch: &mut Watch<'a>);
}

/// What the listeners of one scheme share with the workers.
pub trait ListenerGroup: Send + Sync {
    fn listen(&mut self, binding: &Binding) -> Result<Box<dyn Acceptor>, ListenError>;

    /// Must be called on the worker's own thread.
    fn transport(&self, handshake: HandshakeConfig, arena: &Arena)
    -> Result<Box<dyn Transport>, ListenError>;
}
