//! Why a node closes a connection. The text goes to the client and to the log.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Duration;

use crate::HANDSHAKE_LIMIT;
use nvmerail_proto::wire::{Head, Kind, Malformed};

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum CloseReason {
    #[error("{0}; use a client that follows docs/protocol.md, and check the network")]
    Malformed(#[from] Malformed),
    #[error("it did not prove the token; give it the file that `token_file` names")]
    Denied,
    #[error("its handshake took over {HANDSHAKE_LIMIT:?}; check the client and the network")]
    Late,
    #[error("the worker is full and its handshake was the oldest; close some connections, or try again")]
    Displaced,
    #[error(
        "it held memory and moved under 1 MiB in {0:?}; poll the client or read its replies more often, or check the network"
    )]
    Stalled(Duration),
    #[error(
        "it held memory and moved nothing while the node was at its memory budget; read its replies more often, or give the node more memory"
    )]
    StalledAtBudget,
    #[error(
        "its commands and unread replies do not fit in the node's memory budget; send fewer at once, or give the node more memory"
    )]
    OverBudget,
}

impl CloseReason {
    /// The connection's last frame.
    pub fn frame(self) -> Head {
        match self {
            Self::Denied => Head::new(Kind::Denied, &[], 0),
            _ => Head::new(Kind::Goodbye, &[self.to_string().as_bytes()], 0),
        }
    }
}

/// Logs that a client was refused or disconnected.
pub fn report(client: Option<SocketAddr>, reason: impl Display) {
    match client {
        Some(client) => tracing::warn!(%client, "turned client {client} away: {reason}"),
        None => tracing::warn!("turned a client away: {reason}"),
    }
}
