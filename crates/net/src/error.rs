//! What can go wrong with a connection.

use std::io;

use nvmerail_proto::os_error::{self, advice, explain};
use nvmerail_proto::text::one_line;
use nvmerail_proto::wire::{Frame, Kind, Malformed, Refusal};
use nvmerail_sys::host::memlock_limit;

pub const NO_RDMA_BUILD: &str = "this build has no RDMA; build with `--features rdma`, or use tcp://";

pub fn without_rdma(cause: &io::Error) -> String {
    let absent = [os_error::OWN, libc::ENOENT, libc::ENODEV, libc::ENOSYS, libc::EOPNOTSUPP];
    let install =
        "install librdmacm1 and ibverbs-providers, load rdma_ucm, and check `rdma link`, or use tcp://";
    explain(cause, &[(&absent, install), (os_error::DENIED, "give this user access to /dev/infiniband")])
}

pub fn registering(cause: &io::Error, alternative: &str) -> String {
    let fix = format!("raise the memlock limit (now {}){alternative}", memlock_limit());
    // A limit of 0 gives EPERM.
    let mapped_file = "a NIC cannot use a mapped file, so copy it into memory first";
    explain(cause, &[(&[libc::ENOMEM, libc::EPERM, libc::EAGAIN], &fix), (&[libc::EFAULT], mapped_file)])
}

fn connecting(cause: &io::Error) -> String {
    match cause.kind() {
        io::ErrorKind::ConnectionRefused => {
            "; check the address, and that `nvmerail serve` is running".to_owned()
        }
        // An error with no number of its own has its advice in its text.
        _ if cause.raw_os_error().is_none() => String::new(),
        _ => advice(cause, &[(os_error::DENIED, "check the firewall")]),
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectionError {
    #[error("{0}{fix}", fix = connecting(.0))]
    Io(#[from] io::Error),
    #[error("the node closed the connection; see its log")]
    Closed,
    #[error("the node turned this client away: {0}")]
    Disconnected(String),
    #[error("the node did not answer in time; check it, or raise the timeout")]
    TimedOut,
    #[error("the operation was cancelled")]
    Cancelled,
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the node wants RoCE traffic class {0}; give this client that class, or none")]
    OtherClass(u8),
    #[error("the node wants a token; give its token file (--token-file, token_file or NVMERAIL_TOKEN_FILE)")]
    TokenWanted,
    #[error("the node has no token, so it cannot prove who it is; connect without one")]
    TokenUnwanted,
    #[error("the node refused the token; use the file that its `token_file` names")]
    TokenWrong,
    #[error(
        "the node is older than this client, and could let a write that timed out undo a later one; upgrade the node first"
    )]
    NoDeadlines,
    #[error("redis:// is for Redis clients, such as redis-cli; give the node's tcp:// or rdma:// address")]
    NotNative,
    #[error("{NO_RDMA_BUILD}")]
    NotBuilt,
    #[error(
        "this process was forked from one that had used RDMA, and the NIC's library cannot be opened twice; \
         use tcp:// here, connect only after the fork, or spawn the process instead"
    )]
    Forked,
    #[error("RDMA is not available {}", without_rdma(.0))]
    NoRdma(io::Error),
    #[error("cannot register memory with the RDMA NIC {}", registering(.0, ""))]
    Register(io::Error),
}

impl ConnectionError {
    /// Whether the two sides do not have the same token.
    pub fn is_denial(&self) -> bool {
        matches!(self, Self::TokenWanted | Self::TokenUnwanted | Self::TokenWrong)
    }

    /// What it means when the node sends another frame than those that the client waits for.
    pub(super) fn unexpected(frame: &Frame<'_>) -> Self {
        match frame.kind {
            Kind::Goodbye => Self::Disconnected(one_line(&String::from_utf8_lossy(frame.message))),
            _ => Malformed("unexpected frame").into(),
        }
    }
}
