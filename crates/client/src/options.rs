//! How a client connects.

use std::time::Duration;

use crate::{Error, ErrorKind};
use nvmerail_net::Dialer;
use nvmerail_proto::config::{RdmaConfig, Token};
use nvmerail_sys::host::nic::Interface;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Spread {
    EveryWorker,
    /// The node's choice, and those that follow it, up to this many.
    AtMost(usize),
    OneWorker(u16),
}

/// Settings for [`Client::connect_with`](super::Client::connect_with).
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) token: Option<Token>,
    pub(super) timeout: Duration,
    pub(super) spread: Spread,
    pub(super) rdma: RdmaConfig,
    pub(super) nics: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            token: None,
            timeout: Duration::from_secs(30),
            spread: Spread::EveryWorker,
            rdma: RdmaConfig::default(),
            nics: Vec::new(),
        }
    }
}

impl Options {
    /// No token, a timeout of 30 s, and a connection to every worker of every shard.
    pub fn new() -> Self {
        Self::default()
    }

    /// The token that the node's `token_file` holds, or `None` if it has none.
    pub fn token(self, token: impl Into<Option<Token>>) -> Self {
        Self { token: token.into(), ..self }
    }

    /// How long connecting or an operation may take. An operation gets one second more for each
    /// 16 MiB of buffers that are in flight on its connection when it is submitted.
    pub fn timeout(self, timeout: Duration) -> Self {
        const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);
        Self { timeout: timeout.min(FOREVER), ..self }
    }

    /// Connects to a shard only when it is needed, and to one worker of its choice. It suits a
    /// short-lived client.
    pub fn single_connection(self) -> Self {
        self.workers(1)
    }

    /// Connects to a shard only when it is needed, and to at most `most` of its workers. A worker takes
    /// only so many connections, so this suits a fleet of many clients.
    pub fn workers(self, most: usize) -> Self {
        Self { spread: Spread::AtMost(most.max(1)), ..self }
    }

    /// As [`single_connection`](Self::single_connection), but to this worker. Any worker serves any
    /// key of its shard.
    pub fn worker(self, worker: u16) -> Self {
        // The highest number means "any" on the wire, and no node has as many as the next.
        Self { spread: Spread::OneWorker(worker.min(u16::MAX - 1)), ..self }
    }

    /// The NICs of this machine to connect from, each by its IP address, its interface or its RDMA
    /// device, such as `192.0.2.9`, `eth2` or `mlx5_0`. Without them the routing table chooses.
    ///
    /// Each NIC gets its own connection to each worker. If one fails, the reads that were on it are
    /// sent again through another, the writes end as "outcome unknown", and the others carry on.
    pub fn nics(self, nics: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { nics: nics.into_iter().map(Into::into).collect(), ..self }
    }

    /// The traffic class, PCIe ordering and ACK timeout for `rdma://`.
    pub fn rdma(self, rdma: RdmaConfig) -> Self {
        Self { rdma, ..self }
    }

    #[doc(hidden)]
    pub fn dialer(&self) -> Dialer {
        Dialer::new(self.token.clone(), self.rdma)
    }

    #[doc(hidden)]
    pub fn interfaces(&self) -> Result<Vec<Interface>, Error> {
        let mut nics: Vec<Interface> = Vec::new();
        for word in &self.nics {
            let nic =
                Interface::find(word).map_err(|error| Error::new(ErrorKind::Invalid, error.to_string()))?;
            if nics.contains(&nic) {
                let problem = format!("NIC {word:?} is named twice, as {}; name each once", nic.address);
                return Err(Error::new(ErrorKind::Invalid, problem));
            }
            nics.push(nic);
        }
        Ok(nics)
    }
}
