//! One change to the machine.

use std::{fmt, io};

use serde::Serialize;

use crate::system::binding::Binding;
use nvmerail_proto::text::Size;
use nvmerail_sys::host::PciAddress;
use nvmerail_sys::host::hugepages::{self, MOUNT_POINT, Pool};

#[derive(Serialize)]
#[serde(tag = "action", rename_all = "lowercase")]
pub enum Change {
    Bind {
        address: PciAddress,
        from: Option<String>,
        #[serde(flatten)]
        to: Binding,
    },
    Reserve {
        #[serde(flatten)]
        pool: Pool,
        from: u64,
        pages: u64,
    },
    Mount,
    Unmount,
}

impl Change {
    pub fn apply(&self) -> io::Result<()> {
        match self {
            Self::Bind { address, to, .. } => to.apply(*address),
            Self::Reserve { pool, pages, .. } => pool.resize(*pages),
            Self::Mount => hugepages::mount(),
            Self::Unmount => hugepages::unmount(),
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bind { address, from, to } if *from == to.driver => {
                write!(f, "restore the driver_override of {address}")
            }
            Self::Bind { address, from, to } => {
                let [from, to] = [from, &to.driver].map(|driver| driver.as_deref().unwrap_or("no driver"));
                write!(f, "move {address} from {from} to {to}")
            }
            Self::Reserve { pool, from, pages } => {
                let place = pool.numa_node.map_or_else(String::new, |node| format!(" on NUMA node {node}"));
                write!(f, "set the {} hugepages{place} from {from} to {pages}", Size::of(pool.page_bytes))
            }
            Self::Mount => write!(f, "mount hugetlbfs on {MOUNT_POINT}"),
            Self::Unmount => write!(f, "unmount {MOUNT_POINT}"),
        }
    }
}
