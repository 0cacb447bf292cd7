//! Comparing this node's map with those of the other nodes, at the start and for as long as it runs.
//!
//! At the start, any other map is a refusal. Later the node cannot tell who is wrong, so it serves
//! while more nodes have its map than have another. One misconfigured node then stops only itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::error::Cause;
use super::mount::in_parallel;
use crate::client::{Known, dial};
use crate::config::{ClusterMap, Config, Scheme, Seat, Token};
use crate::transport::{Call, Dialer, LinkError};

/// A peer that takes longer counts as down.
const PEER_LIMIT: Duration = Duration::from_secs(3);
pub(super) const ROUND: Duration = Duration::from_secs(2);
/// A connection costs the peer's worker time, so one that has agreed is left alone for this long.
const TRUST: Duration = Duration::from_secs(60);

const SAME_MAP: &str = "give every node the same map, and stop them all to change it";

#[derive(PartialEq, Eq)]
enum Finding {
    Agrees,
    /// A node with no map has no say against ours.
    Differs {
        how: String,
        has_map: bool,
    },
    Denies,
    Down,
}

struct Peer {
    name: String,
    finding: Finding,
    asked_at: Instant,
}

/// What is wrong among the nodes, in words.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Dispute {
    pub notes: Vec<String>,
    /// Why this node must serve no key.
    pub halt: Option<String>,
}

impl Dispute {
    pub fn log_news(&self, before: &Self) {
        self.notes
            .iter()
            .filter(|note| !before.notes.contains(note))
            .for_each(|note| tracing::warn!("{note}"));
        match (&before.halt, &self.halt) {
            (None, Some(reason)) => tracing::error!("{reason}"),
            (Some(_), None) => tracing::info!("serving keys again"),
            _ => {}
        }
    }
}

pub(super) struct Peers {
    dialer: Dialer,
    map: Arc<ClusterMap>,
    name: String,
    others: Vec<Peer>,
}

impl Peers {
    pub fn new(config: &Config, token: Option<Token>, seat: &Seat) -> Self {
        let name = seat.shard().node.clone();
        let peer =
            |name: &str| Peer { name: name.to_owned(), finding: Finding::Down, asked_at: Instant::now() };
        let others = seat.map.nodes().into_iter().filter(|&node| node != name).map(peer).collect();
        Self { dialer: Dialer::new(token, config.rdma), map: Arc::clone(&seat.map), name, others }
    }

    /// Comes before the node listens, so whoever answers at its own address is another process.
    pub fn check_before_listening(&mut self) -> Result<(), Cause> {
        let own = self.name.clone();
        self.others.push(Peer { name: own, finding: Finding::Down, asked_at: Instant::now() });
        self.ask(|_| true)?;
        if self.others.pop().is_some_and(|own| own.finding == Finding::Agrees) {
            return Err(Cause::Membership(format!(
                "node {} is running already; stop it, or correct `cluster.node` if this is another node",
                self.name
            )));
        }
        self.refuse_any_other_map()
    }

    /// Of two nodes that start together, at least one finds the other here.
    pub fn check_once_listening(&mut self) -> Result<Dispute, Cause> {
        self.ask(|peer| peer.finding == Finding::Down)?;
        self.refuse_any_other_map().map(|()| self.dispute())
    }

    pub fn review(&mut self) -> Result<Dispute, Cause> {
        self.ask(|peer| peer.finding != Finding::Agrees || peer.asked_at.elapsed() > TRUST)?;
        if self.dissenters().next().is_some() {
            // The count must not rest on old answers.
            self.ask(|peer| peer.finding == Finding::Agrees)?;
        }
        Ok(self.dispute())
    }

    fn ask(&mut self, is_due: impl Fn(&Peer) -> bool) -> Result<(), Cause> {
        let (dialer, map) = (&self.dialer, &*self.map);
        let ask = |peer: &mut Peer| {
            (peer.finding, peer.asked_at) = (compare(dialer, map, &peer.name), Instant::now());
            Ok(())
        };
        in_parallel(self.others.iter_mut().filter(|peer| is_due(peer)), ask).map(drop)
    }

    /// What to say of each node that has another map, and whether it has one at all.
    fn dissenters(&self) -> impl Iterator<Item = (String, bool)> {
        self.others.iter().filter_map(|Peer { name, finding, .. }| match finding {
            Finding::Differs { how, has_map } => Some((
                format!("node {name} is running with another cluster map ({how}); {SAME_MAP}"),
                *has_map,
            )),
            _ => None,
        })
    }

    fn refuse_any_other_map(&self) -> Result<(), Cause> {
        self.dissenters().next().map_or(Ok(()), |(said, _)| Err(Cause::Membership(said)))
    }

    fn dispute(&self) -> Dispute {
        let with = |wanted: Finding| self.others.iter().filter(move |peer| peer.finding == wanted);
        let against: Vec<_> = self.dissenters().filter(|(_, has_map)| *has_map).collect();
        let halt = (against.len() > with(Finding::Agrees).count())
            .then(|| format!("node {} serves no keys while {}", self.name, against[0].0));
        let strangers = with(Finding::Denies).map(|Peer { name, .. }| {
            format!(
                "node {name} does not have this node's token, so no client can use both; give all the same"
            )
        });
        Dispute { notes: self.dissenters().map(|(said, _)| said).chain(strangers).collect(), halt }
    }
}

fn compare(dialer: &Dialer, map: &ClusterMap, node: &str) -> Finding {
    let mut addresses = map.shards()[map.shards_of(node)[0]].addresses.clone();
    addresses.sort_by_key(|address| address.scheme() != Scheme::Tcp);
    let deadline = Instant::now() + PEER_LIMIT;
    let ask = |address| {
        let call = Call { address, from: None, worker: None, deadline };
        match dial(dialer, &call, Known::Map(map.fingerprint())).map(|reached| reached.map) {
            Ok(None) => Some(Finding::Agrees),
            Ok(Some(theirs)) => Some(Finding::Differs {
                how: map.difference(&theirs),
                has_map: !theirs.nodes()[0].is_empty(),
            }),
            Err(error) => LinkError::is_denial(&error).then_some(Finding::Denies),
        }
    };
    addresses.into_iter().find_map(ask).unwrap_or(Finding::Down)
}
