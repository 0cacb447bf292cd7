//! What can go wrong with a listener or a connection.

use std::io;

use crate::config::Address;
#[cfg(feature = "rdma")]
use crate::host::memlock_limit;
use crate::text::one_line;
use crate::wire::{Frame, Kind, Malformed, Refusal};

const NO_RDMA_BUILD: &str = "this build has no RDMA; build with `--features rdma`, or use tcp://";
#[cfg(feature = "rdma")]
const RDMA_FIX: &str =
    "install librdmacm1 and ibverbs-providers, load rdma_ucm, and check `rdma link`, or use tcp://";

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("cannot listen on {address} ({cause}); {}", match cause.kind() {
        io::ErrorKind::AddrInUse => "stop what is using the port, or choose another in `listen`",
        io::ErrorKind::PermissionDenied => "choose a port above 1023 in `listen`",
        _ => "`listen` needs an address of this machine, and for rdma:// one of an RDMA NIC",
    })]
    Bind { address: Address, cause: io::Error },
    #[error("cannot listen on {0}: {NO_RDMA_BUILD}")]
    NotBuilt(Address),
    #[cfg(feature = "rdma")]
    #[error("cannot listen on {address}: RDMA is not available ({cause}); {RDMA_FIX}")]
    NoRdma { address: Address, cause: io::Error },
    #[cfg(feature = "rdma")]
    #[error(
        "cannot register the arena with an RDMA NIC ({0}); raise the memlock limit (now {limit}) \
         or lower memory.per_worker",
        limit = memlock_limit()
    )]
    Register(io::Error),
    #[error("cannot set up a worker's network queues ({0}); raise the limit on open files")]
    Queues(#[from] io::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("{0}{fix}", fix = match .0.kind() {
        io::ErrorKind::ConnectionRefused => "; check the address, and that `nvmerail serve` is running",
        _ => "",
    })]
    Io(#[from] io::Error),
    #[error("the node closed the connection; see its log")]
    Closed,
    #[error("the node turned this client away: {0}")]
    Dismissed(String),
    #[error("the node did not answer in time; check it, or raise the timeout")]
    TimedOut,
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the node wants a token; give its token file (--token-file or NVMERAIL_TOKEN_FILE)")]
    TokenWanted,
    #[error("the node has no token, so it cannot prove who it is; connect without one")]
    TokenUnwanted,
    #[error("the node refused the token; use the file that its `token_file` names")]
    TokenWrong,
    #[error("redis:// is for Redis clients, such as redis-cli; give the node's tcp:// or rdma:// address")]
    NotNative,
    #[cfg(not(feature = "rdma"))]
    #[error("{NO_RDMA_BUILD}")]
    NotBuilt,
    #[cfg(feature = "rdma")]
    #[error("RDMA is not available ({0}); {RDMA_FIX}")]
    NoRdma(io::Error),
    #[cfg(feature = "rdma")]
    #[error("cannot register memory with the RDMA NIC ({0}); raise the memlock limit (now {limit})", limit = memlock_limit())]
    Register(io::Error),
}

impl LinkError {
    /// Whether the two sides do not have the same token.
    pub fn is_denial(&self) -> bool {
        matches!(self, Self::TokenWanted | Self::TokenUnwanted | Self::TokenWrong)
    }

    /// What it means when the node sends another frame than those that the client waits for.
    pub(super) fn unexpected(frame: &Frame<'_>) -> Self {
        match frame.kind {
            Kind::Goodbye => Self::Dismissed(one_line(&String::from_utf8_lossy(frame.message))),
            _ => Malformed("unexpected frame").into(),
        }
    }
}
