//! Which slots each shard of a starting node may serve. No stored key may be stranded.
//!
//! It comes before any shard is mounted, since that records the slots.

use super::error::Cause;
use crate::cluster::{Candidate, ClusterError, ClusterState, Etcd, Id, PEERS_TO_ASK, Peers};
use crate::config::Config;
use crate::coordinator::Member;
use crate::worker::Routing;
use nvmerail_client::ErrorKind;
use nvmerail_proto::config::{Address, MapVersion, ShardAssignment, WhenFull};
use nvmerail_proto::slots::{RecordedSlots, SlotSet};
use nvmerail_store::{Members, Shard, ShardScan};

/// A shard's place, alone or in a cluster.
pub(crate) struct Seat {
    pub assignment: ShardAssignment,
    /// What its drives are to record.
    pub slots: RecordedSlots,
    pub cluster: Option<MapVersion>,
    pub member: Option<Member>,
    /// Whether it has been a member before this start.
    has_run: bool,
    /// Why it serves nothing.
    refusal: Option<String>,
}

impl Seat {
    pub fn alone(assignment: ShardAssignment) -> Self {
        Self {
            slots: assignment.recorded_slots(),
            assignment,
            cluster: None,
            member: None,
            has_run: false,
            refusal: None,
        }
    }

    /// For the shard `number` of `map`. One that has only just joined gets the map's slots.
    pub fn in_cluster(map: ClusterState, number: usize, scan: &ShardScan, addresses: Vec<Address>) -> Self {
        let (assignment, own) = (map.assignment(number), scan.newest());
        let (slots, cluster) =
            own.map_or_else(Default::default, |own| (own.recorded_slots.clone(), own.cluster));
        let Some(id) = own.map(|own| Id(own.shard.0)).filter(|&id| map.shards[number].id == Some(id)) else {
            let node = &map.shards[number].node;
            let refusal = format!(
                "shard {number} does not have the drives that it joined the cluster with; bring those back. If they are \
                 lost and other nodes have taken its slots over, format new ones and restart. Otherwise drain node {node} as \
                 far as that goes, and then remove it with --accept-data-loss"
            );
            return Self { assignment, slots, cluster, member: None, has_run: false, refusal: Some(refusal) };
        };
        let slots = if cluster.is_some() {
            slots
        } else {
            RecordedSlots { slots: assignment.slots().clone(), division: 0 }
        };
        let (has_run, cluster) = (cluster.is_some(), cluster.or(assignment.version));
        Self {
            assignment,
            slots,
            cluster,
            member: Some(Member::new(
                map,
                cluster.map_or(0, |version| version.epoch),
                (number, id),
                addresses,
            )),
            has_run,
            refusal: None,
        }
    }

    pub fn routing(&self, shard: &Shard, members: &Members, when_full: WhenFull) -> Routing {
        Routing::new(self.assignment.clone(), self.slots.slots.clone(), members).changed(|routing| {
            self.member
                .iter()
                .for_each(|member| member.route_at_start(&self.slots.slots, self.has_run, routing));
            if self.refusal.is_some() {
                (routing.served, routing.shortfall) = (SlotSet::default(), self.refusal.clone());
            }
            routing.is_minority = when_full == WhenFull::Evict
                && !shard.has_no_drive()
                && 2 * shard.outages().len() >= shard.drive_count();
        })
    }

    /// The newest map that a shard's drives hold.
    pub fn stored_map(scan: &ShardScan) -> Option<ClusterState> {
        let maps =
            scan.recovered.iter().filter_map(|(_, found)| ClusterState::decode(found.map.as_ref()?).ok());
        maps.max_by_key(|map| map.epoch)
    }
}

/// `bound` has each shard's `listen`, with the ports that it got. A node that does not listen gets no `etcd`.
pub(super) fn find_seats(
    config: &Config,
    bound: &[Vec<Address>],
    scans: &[ShardScan],
    etcd: Option<Etcd>,
    peers: &Peers,
) -> Result<Vec<Seat>, Cause> {
    let joined = scans.iter().filter_map(|scan| scan.newest()?.cluster).max_by_key(|version| version.epoch);
    match &config.cluster.node {
        None if joined.is_some() => Err(Cause::Membership(
            "these drives belong to a cluster, whose other nodes hold most of the keys; put the `[cluster]` table back".to_owned(),
        )),
        // With no drive at all the node does not start, and for a better reason.
        Some(_) if (joined.is_some() || etcd.is_some()) && scans.iter().any(|scan| scan.newest().is_some()) => {
            join(config, peers, bound, scans, (etcd, joined))
        }
        _ => {
            let assignments = ShardAssignment::without_map(config.shards.iter().zip(bound).map(|(shard, bound)| shard.advertised(bound)));
            check_alone(&assignments, scans)?;
            Ok(assignments.into_iter().map(Seat::alone).collect())
        }
    }
}

fn join(
    config: &Config,
    peers: &Peers,
    bound: &[Vec<Address>],
    scans: &[ShardScan],
    (etcd, joined): (Option<Etcd>, Option<MapVersion>),
) -> Result<Vec<Seat>, Cause> {
    let (node, may_ask) = (&*peers.own_name, etcd.is_some());
    let candidate = |(place, scan): (usize, &ShardScan)| Candidate {
        id: scan.newest().map(|own| Id(own.shard.0)),
        addresses: config.shards[place].addresses_in_a_cluster(&bound[place], &[]),
        has_joined: scan.newest().is_some_and(|own| own.cluster.is_some()),
        served: scan.recorded().map(|recorded| recorded.slots.clone()).unwrap_or_default(),
        holds_keys: scan.recovered.iter().any(|(_, found)| found.usage.keys > 0)
            || (scan.recorded().is_some() && !scan.missing().is_empty()),
        is_cache: config.when_full == WhenFull::Evict,
    };
    let candidates = Vec::from_iter(scans.iter().enumerate().map(candidate));
    let admit = |map: &mut ClusterState| match joined {
        // As after `cluster init` on an etcd that had lost the map. Only a node that runs can put that back.
        Some(own) if own.cluster != map.identity.0 && map.is_unused() => {
            Err(ClusterError::NoMap(map.name.clone()))
        }
        Some(own) if own.cluster != map.identity.0 => Err(ClusterError::Refused(format!(
            "etcd holds another cluster {:?} than the one that these drives have joined; correct `cluster.etcd` and `cluster.name`",
            map.name
        ))),
        // Its epoch has been raised for the change.
        Some(own) if own.epoch >= map.epoch => Err(ClusterError::Unreachable(format!(
            "etcd has epoch {} of the map, but this node has seen {}; run `nvmerail cluster restore`",
            map.epoch - 1,
            own.epoch
        ))),
        _ => map.admit(node, &candidates),
    };
    let unasked = || {
        ClusterError::Unreachable(
            "no drive holds the cluster's map; start the node once while etcd runs".to_owned(),
        )
    };
    let update = |mut etcd: Etcd| {
        if joined.is_none() {
            check_token(&etcd.read()?.0, peers)?;
        }
        etcd.update(admit)
    };
    let current = match etcd.ok_or_else(unasked).and_then(update) {
        Err(error)
            if joined.is_none() || matches!(error, ClusterError::Refused(_) | ClusterError::Removed(_)) =>
        {
            return Err(error.into());
        }
        current => current,
    };
    // The node may have been given up as lost, and then its slots are another's.
    if let (Err(_), Some(own), true) = (&current, joined, may_ask)
        && let Some(stored) = scans.iter().find_map(Seat::stored_map)
    {
        let maps = peers.ask(&stored, PEERS_TO_ASK).into_iter().filter_map(|(_, answer)| answer.ok()?);
        maps.filter(|map| map.is_later_than(own)).try_for_each(|mut map| map.admit(node, &candidates))?;
    }
    let seat = |(place, scan): (usize, &ShardScan)| {
        let map = match (Seat::stored_map(scan), &current) {
            (Some(stored), _) => stored,
            (None, Ok(current)) => current.clone(),
            (None, Err(error)) => scans.iter().find_map(Seat::stored_map).ok_or_else(|| error.clone())?,
        };
        // With no etcd, this is the only check that the config still has the same shards.
        map.clone().admit(node, &candidates)?;
        let number = map.find(node)?[place];
        let listed = &current.as_ref().unwrap_or(&map).shards[number].addresses;
        let addresses = config.shards[place].addresses_in_a_cluster(&bound[place], listed).ok_or_else(|| {
            ClusterError::Refused(format!("node {node} listens on a wildcard that the map's addresses do not lead to; set `advertise`"))
        })?;
        Ok::<_, ClusterError>(Seat::in_cluster(map, number, scan, addresses))
    };
    Ok(scans.iter().enumerate().map(seat).collect::<Result<_, _>>()?)
}

/// A member with another token could neither take slots nor be drained.
fn check_token(map: &ClusterState, peers: &Peers) -> Result<(), ClusterError> {
    peers.ask(map, PEERS_TO_ASK).into_iter().try_for_each(|(other, answer)| match answer {
        Err(error) if error.kind() == ErrorKind::Denied => Err(ClusterError::Refused(format!(
            "node {other} refuses this node's token, so it has not joined; give it a copy of that node's `token_file`"
        ))),
        _ => Ok(()),
    })
}

/// The shards of a node that is in no cluster share the slots evenly, so they must stay the same.
fn check_alone(assignments: &[ShardAssignment], scans: &[ShardScan]) -> Result<(), Cause> {
    let (shards, division) = (|| assignments.iter().zip(scans), assignments[0].division());
    let recorded =
        Vec::from_iter(shards().filter_map(|(assignment, scan)| Some((assignment, scan.recorded()?))));
    let is_changed = recorded.iter().any(|(_, old)| old.division != division);
    let has_drive = scans.iter().any(|scan| !scan.recovered.is_empty());
    let unseen = shards()
        .find(|(_, scan)| scan.recovered.is_empty())
        .filter(|_| has_drive && (is_changed || recorded.is_empty()));
    let problem = if let Some((own, old)) = recorded.iter().find(|(own, old)| old.slots != *own.slots()) {
        format!(
            "gives shard {} slots {} in place of {}, which would strand keys",
            own.number,
            own.slots(),
            old.slots
        )
    } else if let Some((own, scan)) = unseen {
        let why = scan.missing().first().map(|(_, vacancy)| vacancy.reason.clone()).unwrap_or_default();
        return Err(Cause::Membership(format!(
            "this set of shards is new to the node's drives, and could strand keys of shard {} that cannot be seen now; bring its drives back first ({why})",
            own.number
        )));
    } else if is_changed {
        "adds or drops a shard, which could strand keys".to_owned()
    } else {
        return Ok(());
    };
    Err(Cause::Membership(format!(
        "the even split of the slots among this node's shards {problem}; put the earlier shards back. If the node had a \
         `cluster.map`, run `nvmerail cluster init --from` with that file, and set `cluster.etcd`"
    )))
}
