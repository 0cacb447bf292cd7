//! Running a shard's coordinator on a thread of its own, with a real clock and a real etcd.

use std::cell::RefCell;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::control::{Control, spawn};
use super::error::Cause;
use super::mounter::Mounter;
use crate::cluster::{ClusterError, ClusterState, Etcd, Peers, Revision};
use crate::config::{Config, MovesConfig};
use crate::coordinator::{Coordinator, Member, Settings, Surroundings};

const MOST_SLOTS_IN_A_BATCH: usize = 4096;

struct Real<'a> {
    control: &'a Control,
    /// Only a member has one.
    etcd: Option<RefCell<Etcd>>,
    peers: Peers,
}

impl Real<'_> {
    fn etcd(&self) -> std::cell::RefMut<'_, Etcd> {
        self.etcd.as_ref().expect("only a member asks for the map").borrow_mut()
    }
}

impl Surroundings for Real<'_> {
    fn now(&self) -> Instant {
        Instant::now()
    }

    async fn pause(&self, most: Duration) {
        if self.control.is_stopping() {
            std::future::pending::<()>().await;
        }
        std::thread::park_timeout(most);
    }

    async fn read_map(
        &self,
        known: Option<Revision>,
    ) -> Result<Option<(ClusterState, Revision)>, ClusterError> {
        let is_unchanged = known.is_some() && known == Some(self.etcd().revision()?);
        (!is_unchanged).then(|| self.etcd().read()).transpose()
    }

    async fn swap_map(
        &self,
        expected: Revision,
        next: &ClusterState,
    ) -> Result<Option<Revision>, ClusterError> {
        self.etcd().swap(expected, next)
    }

    async fn ask_peers(&self, map: &ClusterState, most: usize) -> Vec<ClusterState> {
        self.peers.ask(map, most).into_iter().filter_map(|(_, answer)| answer.ok()?).collect()
    }
}

pub(super) fn spawn_coordinator(
    config: &Config,
    mounter: Arc<Mounter>,
    member: Option<Member>,
    peers: Peers,
    control: &Arc<Control>,
) -> Result<JoinHandle<()>, Cause> {
    let etcd = member.as_ref().map(|_| Etcd::new(&config.cluster).map(RefCell::new)).transpose()?;
    let MovesConfig { rate, drive_timeout, rebuild_after } = config.moves;
    let settings =
        Settings { most_slots_in_a_batch: MOST_SLOTS_IN_A_BATCH, drive_timeout, rebuild_after, rate };
    spawn("coordinator".to_owned(), control, move |control| {
        let _ = mounter.shard_state.moves.coordinator.set(std::thread::current());
        let coordinator = Coordinator::new(Real { control, etcd, peers }, settings, mounter, member);
        // It suspends only for the stop, which to it is a crash like any other.
        let _ = pin!(coordinator.run()).poll(&mut Context::from_waker(Waker::noop()));
    })
}
