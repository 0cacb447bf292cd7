//! The report of `cluster status`.

use std::fmt;

use serde_json::json;

use super::output::{Failure, Output};
use nvmerail_node::cluster::{ClusterState, Group};
use nvmerail_proto::text::{Size, count, one_line, roughly};
use nvmerail_tools::cells;
use nvmerail_tools::cluster::{Planned, Survey};
use nvmerail_tools::report::table::{FIGURE, TEXT, Table, left, or_dash};

struct Report<'a>(&'a Survey);

pub struct MoveTable<'a>(pub &'a [Planned]);

/// Each names its node.
pub fn problems(survey: &Survey) -> Vec<String> {
    let of_shard = |(number, shard): (&usize, &Result<_, String>)| {
        let node = survey.map.shards.get(*number).map_or("", |entry| &entry.node);
        let all = shard
            .as_ref()
            .map_or_else(|error| vec![error.clone()], |shard| Survey::problems_of(shard).collect());
        all.into_iter().map(move |problem| format!("node {node}: {problem}"))
    };
    let mut all = Vec::from_iter(survey.shards.iter().flat_map(of_shard));
    all.dedup();
    all
}

fn is_repairing(group: &Group, shard: usize, replicas: usize) -> bool {
    (1..replicas).contains(&group.copies.len()) && group.learners().any(|learner| learner == shard)
}

fn backups_of(map: &ClusterState, shard: usize) -> usize {
    map.slots_where(|group| group.backups().contains(&shard)).len()
}

fn state_of(survey: &Survey, number: usize) -> &'static str {
    let entry = &survey.map.shards[number];
    match &survey.shards[&number] {
        Err(_) => "no report",
        Ok(shard) if Survey::outage_of(shard).is_some() => "degraded",
        Ok(_) if entry.is_draining && survey.map.held_by(number).is_empty() => "drained",
        Ok(_) if entry.is_draining => "draining",
        Ok(_) if survey.map.groups.iter().any(|group| is_repairing(group, number, survey.map.replicas)) => {
            "catching up"
        }
        Ok(_) => "ok",
    }
}

pub fn report(survey: &Survey, output: &mut Output) -> Result<(), Failure> {
    let map = &survey.map;
    let shards = map.members().map(|(number, entry)| {
        let load = survey.shards[&number].as_ref().ok().map(Survey::load_of);
        json!({
            "number": number,
            "node": entry.node,
            "addresses": entry.addresses,
            "state": state_of(survey, number),
            "slots": map.slots_of(number),
            "slot_count": map.slots_of(number).len(),
            "backup_slot_count": backups_of(map, number),
            "keys": load.map(|load| load.keys),
            "used_bytes": load.map(|load| load.bytes),
            "capacity_bytes": load.map(|load| load.capacity),
        })
    });
    let document = json!({
        "name": map.name,
        "epoch": map.epoch,
        "replicas": map.replicas,
        "unassigned_slots": map.unassigned().len(),
        "unavailable_slots": survey.unavailable().len(),
        "short_slots": map.short().len(),
        "repair_s_left": survey.repair_time().map(|time| time.as_secs()),
        "shards": Vec::from_iter(shards),
        "moves": survey.moves(),
        "problems": problems(survey),
    });
    output.report(&document, Report(survey))
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (survey, map) = (self.0, &self.0.map);
        writeln!(
            f,
            "cluster    {}, epoch {}, {}, {} of each key",
            one_line(&map.name),
            map.epoch,
            count(map.members().count(), "shard"),
            if map.replicas == 1 { "1 copy".to_owned() } else { format!("{} copies", map.replicas) }
        )?;
        if !map.unassigned().is_empty() {
            writeln!(
                f,
                "DEGRADED   {} have no shard; start the nodes, and run `nvmerail cluster rebalance`",
                count(map.unassigned().len(), "slot")
            )?;
        }
        if !survey.unavailable().is_empty() {
            writeln!(
                f,
                "DEGRADED   no sound copy of {} reports, so keys may be unavailable",
                count(survey.unavailable().len(), "slot")
            )?;
        }
        if !map.short().is_empty() {
            let outlook = match survey.repair_time() {
                Some(time) => format!("the repair is projected to end in {}", roughly(time)),
                None => {
                    "the repair waits for a node to return or join, or for a problem below to end".to_owned()
                }
            };
            writeln!(f, "DEGRADED   too few copies of {}; {outlook}", count(map.short().len(), "slot"))?;
        }
        let rows = map.members().map(|(number, entry)| {
            let load = survey.shards[&number].as_ref().ok().map(Survey::load_of);
            let (keys, used, capacity) = (
                load.map(|load| load.keys),
                load.map(|load| Size(load.bytes)),
                load.map(|load| Size(load.capacity)),
            );
            let addresses = Vec::from_iter(entry.addresses.iter().map(ToString::to_string)).join(" ");
            cells![
                entry.node,
                number,
                state_of(survey, number),
                map.slots_of(number).len(),
                backups_of(map, number),
                or_dash(keys),
                or_dash(used),
                or_dash(capacity),
                addresses
            ]
        });
        writeln!(f)?;
        Table::new(
            ["node", "shard", "state", "slots", "backups", "keys", "used", "capacity", "addresses"],
            rows,
        )
        .write(f, &[left(0), FIGURE, TEXT, FIGURE, FIGURE, FIGURE, FIGURE, FIGURE, TEXT])?;
        if !map.moves().is_empty() {
            write!(f, "\n{}", MoveTable(&survey.moves()))?;
        }
        problems(survey).iter().try_for_each(|problem| writeln!(f, "{}", one_line(problem)))
    }
}

impl fmt::Display for MoveTable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |(node, shard): &(String, usize)| format!("{node}, shard {shard}");
        let rows = self.0.iter().map(|each| {
            cells![or_dash(each.from.as_ref().map(name)), name(&each.to), each.slot_count, Size(each.bytes)]
        });
        Table::new(["from", "to", "slots", "about"], rows).write(f, &[left(0), TEXT, FIGURE, FIGURE])
    }
}
