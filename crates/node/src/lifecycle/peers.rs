//! Comparing this node's map with those of the other nodes, at the start and for as long as it runs.
//!
//! A node refuses to start beside one with another map. Later it halts if such a node holds keys, since
//! serving would hide those. Empty nodes must outnumber it, so that one misconfigured new node stops no cluster.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::error::Cause;
use super::mount::in_parallel;
use crate::config::Config;
use nvmerail_client::{Client, Known, Options, dial};
use nvmerail_net::{Call, ConnectionError, Dialer};
use nvmerail_proto::config::{Address, ClusterMap, Scheme, ShardAssignment, Token};
use nvmerail_proto::stats::NodeStatus;

/// A peer that takes longer counts as down.
const PEER_LIMIT: Duration = Duration::from_secs(3);
pub(super) const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// A connection costs the peer's worker time, so one that has agreed is left alone for this long.
const RECHECK_INTERVAL: Duration = Duration::from_secs(60);

const SAME_MAP: &str = "give every node the same map, and stop them all to change it";

#[derive(PartialEq, Eq)]
struct OtherMap {
    how: String,
    has_map: bool,
    holds_keys: bool,
}

#[derive(PartialEq, Eq)]
enum Finding {
    Agrees,
    Differs(OtherMap),
    Denies,
    Down,
}

struct Peer {
    name: String,
    finding: Finding,
    asked_at: Instant,
}

impl Peer {
    fn new(name: &str) -> Self {
        Self { name: name.to_owned(), finding: Finding::Down, asked_at: Instant::now() }
    }
}

/// How the nodes' maps and tokens disagree, in words.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct MapConflict {
    pub notes: Vec<String>,
    /// Why this node must serve no key.
    pub halt: Option<String>,
}

impl MapConflict {
    pub fn log_changes(&self, before: &Self) {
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
    options: Options,
    map: Arc<ClusterMap>,
    name: String,
    others: Vec<Peer>,
}

impl Peers {
    pub fn new(config: &Config, token: Option<Token>, assignment: &ShardAssignment) -> Self {
        let name = assignment.shard().node.clone();
        let others = assignment.map.nodes().into_iter().filter(|&node| node != name).map(Peer::new).collect();
        let options = Options::new().single_connection().timeout(PEER_LIMIT).rdma(config.rdma);
        let (options, dialer) = (options.token(token.clone()), Dialer::new(token, config.rdma));
        Self { dialer, options, map: Arc::clone(&assignment.map), name, others }
    }

    /// Comes before the node listens, so whoever answers at its own address is another process.
    pub fn check_before_listening(&mut self) -> Result<(), Cause> {
        self.others.push(Peer::new(&self.name));
        self.ask(|_| true, false)?;
        if self.others.pop().is_some_and(|own| own.finding == Finding::Agrees) {
            return Err(Cause::Membership(format!(
                "node {} is running already; stop it, or correct `cluster.node` if this is another node",
                self.name
            )));
        }
        self.refuse_any_other_map()
    }

    /// Of two nodes that start together, at least one finds the other here.
    pub fn check_once_listening(&mut self) -> Result<MapConflict, Cause> {
        self.ask(|peer| peer.finding == Finding::Down, false)?;
        self.refuse_any_other_map().map(|()| self.conflict())
    }

    pub fn review(&mut self, own: &NodeStatus) -> Result<MapConflict, Cause> {
        // An empty node loses nothing by staying halted, and would answer for the keys of one that is down.
        let remembers = !holds_keys(own);
        self.ask(
            |peer| peer.finding != Finding::Agrees || peer.asked_at.elapsed() > RECHECK_INTERVAL,
            remembers,
        )?;
        if self.with_other_maps().next().is_some() {
            // The count must not rest on old answers.
            self.ask(|peer| peer.finding == Finding::Agrees, remembers)?;
        }
        Ok(self.conflict())
    }

    /// With `remembers`, a node that holds keys under another map still counts while it is down.
    fn ask(&mut self, is_due: impl Fn(&Peer) -> bool, remembers: bool) -> Result<(), Cause> {
        let (dialer, options, map) = (&self.dialer, &self.options, &*self.map);
        let ask = |peer: &mut Peer| {
            let finding = compare(dialer, options, map, &peer.name);
            let stands =
                remembers && matches!(peer.finding, Finding::Differs(OtherMap { holds_keys: true, .. }));
            if !(stands && finding == Finding::Down) {
                (peer.finding, peer.asked_at) = (finding, Instant::now());
            }
            Ok(())
        };
        in_parallel(self.others.iter_mut().filter(|peer| is_due(peer)), ask).map(drop)
    }

    /// Each node that has another map, with what to say of it.
    fn with_other_maps(&self) -> impl Iterator<Item = (String, &OtherMap)> {
        self.others.iter().filter_map(|Peer { name, finding, .. }| match finding {
            Finding::Differs(other) => Some((
                format!("node {name} is running with another cluster map ({}); {SAME_MAP}", other.how),
                other,
            )),
            _ => None,
        })
    }

    fn refuse_any_other_map(&self) -> Result<(), Cause> {
        self.with_other_maps().next().map_or(Ok(()), |(said, _)| Err(Cause::Membership(said)))
    }

    fn conflict(&self) -> MapConflict {
        let with = |wanted: Finding| self.others.iter().filter(move |peer| peer.finding == wanted);
        let against: Vec<_> = self.with_other_maps().filter(|(_, other)| other.has_map).collect();
        let outvoted = (against.len() > with(Finding::Agrees).count()).then(|| against[0].0.clone());
        let with_keys = self.with_other_maps().find(|(_, other)| other.holds_keys).map(|(said, _)| said);
        let halt =
            with_keys.or(outvoted).map(|said| format!("node {} serves no keys while {said}", self.name));
        let denying = with(Finding::Denies).map(|Peer { name, .. }| {
            format!(
                "node {name} does not have this node's token, so no client can use both; give all the same"
            )
        });
        MapConflict { notes: self.with_other_maps().map(|(said, _)| said).chain(denying).collect(), halt }
    }
}

fn holds_keys(status: &NodeStatus) -> bool {
    status.drives().any(|drive| drive.keys > 0)
}

fn compare(dialer: &Dialer, options: &Options, map: &ClusterMap, node: &str) -> Finding {
    let mut addresses = map.shards()[map.shards_of(node)[0]].addresses.clone();
    addresses.retain(Address::is_native);
    addresses.sort_by_key(|address| address.scheme() != Scheme::Tcp);
    let deadline = Instant::now() + PEER_LIMIT;
    let ask = |address| {
        let call = Call { address, from: None, worker: None, deadline };
        match dial(dialer, &call, Known::Map(map.fingerprint())).map(|reached| reached.map) {
            Ok(None) => Some(Finding::Agrees),
            Ok(Some(theirs)) => {
                let mut client = Client::connect_with(&call.address.to_string(), options.clone()).ok()?;
                Some(Finding::Differs(OtherMap {
                    how: map.difference(&theirs),
                    has_map: !theirs.nodes()[0].is_empty(),
                    holds_keys: holds_keys(&client.status().ok()?),
                }))
            }
            Err(error) => ConnectionError::is_denial(&error).then_some(Finding::Denies),
        }
    };
    addresses.into_iter().find_map(ask).unwrap_or(Finding::Down)
}
