//! What the `cluster` commands do: they ask the nodes how they are, and change the map in etcd.
//!
//! A plan goes into the map as a whole. The nodes carry it out by themselves, so no command has to stay.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use crate::ToolError;
use nvmerail_client::{Client, Options, ShardStatus};
use nvmerail_node::cluster::{ClusterError, ClusterState, Etcd, Goal, Group, Id, Load, Revision};
use nvmerail_proto::config::ClusterMap;
use nvmerail_proto::slots::SlotSet;
use nvmerail_sys::host::random;

/// The map, and each shard's report or why there is none.
pub struct Survey {
    pub map: ClusterState,
    pub shards: BTreeMap<usize, Result<ShardStatus, String>>,
}

/// One move, as it is shown.
#[derive(Serialize)]
pub struct Planned {
    /// A node and a shard. `None` for slots that no shard has.
    pub from: Option<(String, usize)>,
    pub to: (String, usize),
    pub slots: String,
    pub slot_count: usize,
    /// An estimate.
    pub bytes: u64,
}

pub struct Operator {
    pub etcd: Etcd,
    pub name: String,
    /// For reaching the nodes.
    pub options: Options,
}

impl Survey {
    pub fn of(map: ClusterState, options: &Options) -> Result<Self, ToolError> {
        let reports = map.client(options)?.map(|mut client| client.cluster_status()).transpose()?;
        let report = |(number, node): (usize, &str)| {
            let own = reports.iter().flat_map(|all| &all.nodes).find(|report| report.name == node);
            let shard =
                own.and_then(|own| own.status.as_ref()?.shards.iter().find(|shard| shard.number == number));
            (
                number,
                shard.cloned().ok_or_else(|| {
                    own.and_then(|own| own.error.clone()).unwrap_or("it gives no report".to_owned())
                }),
            )
        };
        let shards = map.members().map(|(number, shard)| (number, shard.node.as_str())).map(report).collect();
        Ok(Self { map, shards })
    }

    pub fn load_of(shard: &ShardStatus) -> Load {
        shard.drives.iter().fold(Load::default(), |sum, drive| {
            let stays = u64::from(!drive.is_leaving);
            Load {
                bytes: sum.bytes + drive.capacity_bytes - drive.free_bytes,
                capacity: sum.capacity + stays * drive.capacity_bytes,
                keys: sum.keys + drive.keys,
                max_keys: sum.max_keys + stays * (drive.keys + drive.free_keys),
            }
        })
    }

    /// All that is wrong with a shard, each in words.
    pub fn problems_of(shard: &ShardStatus) -> impl Iterator<Item = String> {
        let etcd = shard.member.iter().filter_map(|member| member.etcd_error.clone());
        Self::outage_of(shard).into_iter().chain(etcd).chain(shard.moves.stalled.clone())
    }

    /// Why some of its keys are unavailable, if any are.
    pub fn outage_of(shard: &ShardStatus) -> Option<String> {
        let failed = shard.drives.iter().find_map(|drive| {
            Some(format!("drive {} does not serve ({})", drive.name, drive.error.as_ref()?))
        });
        shard.error.clone().or(failed)
    }

    fn loads(&self) -> BTreeMap<usize, Result<Load, String>> {
        let load = |shard: &ShardStatus| match Self::outage_of(shard) {
            Some(why) if shard.error.is_none() => Err(format!(
                "{why}. If it is lost, give it up with `nvmerail drive remove --accept-data-loss`"
            )),
            outage => outage.map_or(Ok(Self::load_of(shard)), Err),
        };
        self.shards
            .iter()
            .map(|(&number, shard)| (number, shard.as_ref().map_err(String::clone).and_then(load)))
            .collect()
    }

    /// The slots of which no copy is known to serve every key.
    pub fn unavailable(&self) -> SlotSet {
        let serves = |number: &usize| {
            self.shards
                .get(number)
                .is_some_and(|shard| shard.as_ref().is_ok_and(|shard| Self::outage_of(shard).is_none()))
        };
        self.map.slots_where(|group| !group.copies.is_empty() && !group.copies.iter().any(serves))
    }

    /// A projection of when every slot will have its copies. `None` if a move has stalled, or some primary of a short slot has none.
    pub fn repair_time(&self) -> Option<Duration> {
        if self.shards.values().flatten().any(|shard| shard.moves.stalled.is_some()) {
            return None;
        }
        let is_short = |group: &&Group| group.copies.len() < self.map.replicas;
        let seconds = |primary| self.shards.get(&primary)?.as_ref().ok()?.member.as_ref()?.repair_s_left;
        let all: Option<Vec<_>> =
            self.map.groups.iter().filter(is_short).filter_map(Group::primary).map(seconds).collect();
        all?.into_iter().max().map(Duration::from_secs)
    }

    fn accept_loss(&self, map: &mut ClusterState, node: &str) -> Result<(), ClusterError> {
        let report = |number: usize| self.shards.get(&number)?.as_ref().ok();
        let losses = |number: usize| Some(report(number)?.member.as_ref()?.lost_drives);
        let has_lost = |&(number, losses): &(usize, u32)| losses != map.shards[number].losses;
        let lossy = Vec::from_iter(
            map.find(node)?.into_iter().filter_map(|number| Some((number, losses(number)?))).filter(has_lost),
        );
        let is_intact = |&other: &usize| losses(other).is_none_or(|losses| !has_lost(&(other, losses)));
        let shared =
            map.groups.iter().filter(|group| lossy.iter().any(|(number, _)| group.copies.contains(number)));
        let intact = shared.flat_map(|group| group.copies.iter().copied()).find(is_intact);
        let problem = if lossy.is_empty() {
            format!(
                "node {node} reports no drive whose keys are lost, so nothing was changed; it must run, with its failed drives replaced or removed"
            )
        } else if let Some(other) = intact.map(|number| &map.shards[number].node) {
            format!(
                "node {other} has a copy that may hold those keys, so nothing was changed; it takes over once it runs with all of its \
                 drives. If it is gone for good, first run `nvmerail cluster remove {other} --accept-data-loss`"
            )
        } else {
            lossy.into_iter().for_each(|(number, losses)| map.shards[number].losses = losses);
            map.planned_at = map.epoch;
            return Ok(());
        };
        Err(ClusterError::Refused(problem))
    }

    pub fn moves(&self) -> Vec<Planned> {
        let name = |number: usize| (self.map.shards[number].node.clone(), number);
        let bytes = |from| self.shards.get(&from)?.as_ref().ok().map(|shard| Self::load_of(shard).bytes);
        let planned = self.map.moves().into_iter().map(|each| Planned {
            from: each.from.map(name),
            to: name(each.to),
            slots: each.slots.to_string(),
            slot_count: each.slots.len(),
            bytes: self.map.share_of(&each, each.from.and_then(bytes).unwrap_or(0)),
        });
        planned.collect()
    }
}

impl Operator {
    /// `from` is the map file of a cluster that has had no etcd.
    pub fn init(&mut self, replicas: usize, from: Option<&ClusterMap>) -> Result<ClusterState, ToolError> {
        let map = ClusterState::new(&self.name, Id(random()), replicas, from.map_or(&[], ClusterMap::shards));
        let replaced = match self.etcd.read() {
            Err(ClusterError::NoMap(_)) => Some(Revision::default()),
            // The option may have been forgotten at first, or have named the wrong file.
            held => held.map(|(held, revision)| (from.is_some() && held.is_unused()).then_some(revision))?,
        };
        let is_free =
            replaced.map(|revision| self.etcd.swap(revision, &map)).transpose()?.flatten().is_some();
        let taken = || {
            ToolError::failed(format!(
                "etcd has a cluster {:?} already, so nothing was changed; choose another --name",
                self.name
            ))
        };
        is_free.then_some(map).ok_or_else(taken)
    }

    pub fn survey(&mut self) -> Result<Survey, ToolError> {
        Survey::of(self.etcd.read()?.0, &self.options)
    }

    /// Makes a change to the map, and plans the moves that follow from it. Returns the survey with the new map.
    pub fn change(
        &mut self,
        (goal, drops): (Goal, bool),
        is_dry_run: bool,
        change: impl Fn(&mut ClusterState, &Survey) -> Result<(), ClusterError>,
    ) -> Result<Survey, ToolError> {
        let survey = self.survey()?;
        // The map may have moved on since it was read, so only a later look can tell.
        let seen = survey
            .shards
            .values()
            .flatten()
            .filter_map(|shard| Some(shard.member.as_ref()?.epoch))
            .max()
            .unwrap_or(0);
        let loads = survey.loads();
        let change = |map: &mut ClusterState| {
            if seen >= map.epoch {
                let problem = format!(
                    "a node has seen epoch {seen} of the map, which etcd lacks; run `nvmerail cluster restore`"
                );
                return Err(ClusterError::Refused(problem));
            }
            change(map, &survey)?;
            let is_empty = map.members().next().is_none();
            let needs_no_plan = match goal {
                Goal::Balance | Goal::Drain => false,
                Goal::Replicate => is_empty && map.replicas == 1,
                Goal::Assign => is_empty || survey.map.unassigned().includes(&map.unassigned()),
            };
            if needs_no_plan { Ok(()) } else { map.plan(goal, drops, &loads) }
        };
        let map = if is_dry_run { self.etcd.read()?.0.changed(change)? } else { self.etcd.update(change)? };
        Ok(Survey { map, ..survey })
    }

    /// Gives up the keys that a node's lost drives held, so that it serves the rest of its last copies again.
    pub fn accept_loss(&mut self, node: &str) -> Result<ClusterState, ToolError> {
        let survey = self.survey()?;
        Ok(self.etcd.update(|map| survey.accept_loss(map, node))?)
    }

    /// Puts the newest map that any node has into etcd. `seed` is a client of one of them.
    pub fn restore(
        &mut self,
        seed: &mut Client,
        skips_silent_nodes: bool,
    ) -> Result<ClusterState, ToolError> {
        let mut newest = ClusterState::decode(&seed.cluster_document(None)?)?;
        if newest.name != self.name {
            return Err(ToolError::failed(format!(
                "that node is of the cluster {:?}; give that as --name",
                newest.name
            )));
        }
        loop {
            let (asked, Some(mut client)) = (newest.clone(), newest.client(&self.options)?) else {
                break;
            };
            for (number, shard) in asked.members() {
                match client.cluster_document(Some(number)) {
                    Ok(bytes) => {
                        newest = std::cmp::max_by_key(newest, ClusterState::decode(&bytes)?, |map| map.epoch)
                    }
                    Err(_) if skips_silent_nodes => {}
                    Err(error) => {
                        return Err(ToolError::failed(format!(
                            "node {} may have a newer map, so nothing was changed ({error}); start it or, if it is gone for good, add --accept-data-loss",
                            shard.node
                        )));
                    }
                }
            }
            if newest.epoch == asked.epoch {
                break;
            }
        }
        let (epoch, revision) = match self.etcd.read() {
            Err(ClusterError::NoMap(_)) => (0, Revision::default()),
            Ok((held, revision)) if held.identity != newest.identity && held.is_unused() => (0, revision),
            Ok((held, _)) if held.identity != newest.identity => {
                return Err(ToolError::failed(format!(
                    "etcd holds another cluster {:?}, so nothing was changed; check --etcd",
                    self.name
                )));
            }
            held => held.map(|(held, revision)| (held.epoch, revision))?,
        };
        let is_refused =
            |shard: &ShardStatus| shard.member.as_ref().is_some_and(|member| member.etcd_error.is_some());
        if epoch >= newest.epoch
            && !Survey::of(newest.clone(), &self.options)?.shards.values().flatten().any(is_refused)
        {
            return Err(ToolError::failed("etcd has the newest map, so nothing was changed"));
        }
        newest.epoch = newest.epoch.max(epoch) + 1;
        let changed = || {
            ToolError::failed(
                "the map in etcd has just changed, so nothing was restored; see `nvmerail cluster status`",
            )
        };
        self.etcd.swap(revision, &newest)?.map(|_| newest).ok_or_else(changed)
    }
}
