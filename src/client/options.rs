//! How a client connects.

use std::time::Duration;

use crate::config::{RdmaConfig, Token};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Spread {
    EveryWorker,
    /// The one named, or the node's choice.
    OneWorker(Option<u16>),
}

/// Settings for [`Client::connect_with`](super::Client::connect_with).
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) token: Option<Token>,
    pub(super) timeout: Duration,
    pub(super) spread: Spread,
    pub(super) rdma: RdmaConfig,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            token: None,
            timeout: Duration::from_secs(30),
            spread: Spread::EveryWorker,
            rdma: RdmaConfig::default(),
        }
    }
}

impl Options {
    /// No token, a timeout of 30 s, and a connection to every worker.
    pub fn new() -> Self {
        Self::default()
    }

    /// The token that the node's `token_file` holds.
    pub fn token(self, token: Token) -> Self {
        Self { token: Some(token), ..self }
    }

    /// How long connecting or an operation may take. An operation gets one second more for each
    /// 16 MiB of buffers that are in flight on its connection when it is submitted.
    pub fn timeout(self, timeout: Duration) -> Self {
        const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);
        Self { timeout: timeout.min(FOREVER), ..self }
    }

    /// Makes one connection only, to a worker of the node's choice. It suits a short-lived client.
    pub fn single_connection(self) -> Self {
        Self { spread: Spread::OneWorker(None), ..self }
    }

    /// Makes one connection only, to this worker. Any worker serves any key.
    pub fn worker(self, worker: u16) -> Self {
        // The highest number means "any" on the wire, and no node has as many as the next.
        Self { spread: Spread::OneWorker(Some(worker.min(u16::MAX - 1))), ..self }
    }

    /// The traffic class and PCIe ordering for `rdma://`.
    pub fn rdma(self, rdma: RdmaConfig) -> Self {
        Self { rdma, ..self }
    }
}
