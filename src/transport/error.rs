//! What can go wrong with a listener or a connection.

use std::io;

use crate::config::{Address, HostPort, Scheme};
#[cfg(feature = "rdma")]
use crate::host::memlock_limit;
use crate::os_error::{advice, explain};
use crate::text::one_line;
use crate::wire::{Frame, Kind, Malformed, Refusal};

const NO_RDMA_BUILD: &str = "this build has no RDMA; build with `--features rdma`, or use tcp://";

#[cfg(feature = "rdma")]
fn without_rdma(cause: &io::Error) -> String {
    let absent = [crate::os_error::OWN, libc::ENOENT, libc::ENODEV, libc::ENOSYS, libc::EOPNOTSUPP];
    let install =
        "install librdmacm1 and ibverbs-providers, load rdma_ucm, and check `rdma link`, or use tcp://";
    explain(
        cause,
        &[(&absent, install), (crate::os_error::DENIED, "give this user access to /dev/infiniband")],
    )
}

#[cfg(feature = "rdma")]
fn registering(cause: &io::Error, alternative: &str) -> String {
    let fix = format!("raise the memlock limit (now {}){alternative}", memlock_limit());
    // A limit of 0 gives EPERM.
    explain(cause, &[(&[libc::ENOMEM, libc::EPERM, libc::EAGAIN], &fix)])
}

fn binding(cause: &io::Error, key: &str, is_rdma: bool) -> String {
    let owner = if is_rdma { "one of this machine's RDMA NICs" } else { "this machine" };
    explain(
        cause,
        &[
            (
                &[libc::EADDRINUSE],
                &format!("stop what is using the port, or choose another free port in `{key}`"),
            ),
            (&[libc::EACCES], &format!("choose a port above 1023 in `{key}`")),
            (
                &[libc::EADDRNOTAVAIL, libc::ENODEV, libc::ENOENT],
                &format!("`{key}` needs an address of {owner}"),
            ),
            (&[libc::EAFNOSUPPORT], &format!("this machine has no IPv6, so give `{key}` an IPv4 address")),
        ],
    )
}

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("cannot listen on {address} {}", binding(cause, "listen", address.scheme() == Scheme::Rdma))]
    Bind { address: Address, cause: io::Error },
    #[error("cannot serve metrics on {place} {}", binding(cause, "metrics", false))]
    Metrics { place: HostPort, cause: io::Error },
    #[error("the node's own listeners {0} and {1} overlap on one port; remove one, or give it another port")]
    Collision(String, String),
    #[error("cannot listen on {0}: {NO_RDMA_BUILD}")]
    NotBuilt(Address),
    #[cfg(feature = "rdma")]
    #[error("cannot listen on {address}: RDMA is not available {}", without_rdma(cause))]
    NoRdma { address: Address, cause: io::Error },
    #[cfg(feature = "rdma")]
    #[error("cannot register the arena with an RDMA NIC {}", registering(.0, " or lower memory.per_worker"))]
    Register(io::Error),
    #[error("cannot set up a worker's network queues {}", explain(.0, &[]))]
    Queues(#[from] io::Error),
}

fn connecting(cause: &io::Error) -> String {
    match cause.kind() {
        io::ErrorKind::ConnectionRefused => {
            "; check the address, and that `nvmerail serve` is running".to_owned()
        }
        // An error with no number of its own has its advice in its text.
        _ if cause.raw_os_error().is_none() => String::new(),
        _ => advice(cause, &[(crate::os_error::DENIED, "check the firewall")]),
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("{0}{fix}", fix = connecting(.0))]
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
    #[error(
        "the node is older than this client, and could let a write that timed out undo a later one; upgrade the node first"
    )]
    NoDeadlines,
    #[error("redis:// is for Redis clients, such as redis-cli; give the node's tcp:// or rdma:// address")]
    NotNative,
    #[cfg(not(feature = "rdma"))]
    #[error("{NO_RDMA_BUILD}")]
    NotBuilt,
    #[cfg(feature = "rdma")]
    #[error("RDMA is not available {}", without_rdma(.0))]
    NoRdma(io::Error),
    #[cfg(feature = "rdma")]
    #[error("cannot register memory with the RDMA NIC {}", registering(.0, ""))]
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
