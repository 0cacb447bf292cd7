//! What an operator might do to a simulated cluster, whether or not the last order has been carried out.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::{Node, Run};
use crate::cluster::{Goal, Load, MAX_REPLICAS};
use crate::lifecycle::{Cause, Mounter};
use crate::simulation::device::SimulatedDisk;
use crate::simulation::medium::Presence;
use crate::simulation::remount::Arriving;
use crate::simulation::scenario::MAX_DRIVES;
use nvmerail_device::DriveId;

impl Run<'_> {
    /// With up to `steps` between two orders.
    pub(super) fn operate(&mut self, steps: u64) {
        for _ in 0..self.random.usize(2..8) {
            (0..self.random.u64(..steps)).for_each(|_| self.step_under_load());
            let (number, medium) = (self.random.usize(..self.nodes.len()), self.random.usize(..MAX_DRIVES));
            match self.random.u8(..6) {
                0..3 if self.nodes.len() > 1 => self.replan(),
                3 if self.etcd.borrow().map.replicas > 1 => self.stop(number),
                _ => self.change_drive(number, medium),
            }
            while self.faults.drives && !self.one_in(4) {
                (0..self.random.u64(..400)).for_each(|_| self.step_under_load());
                let (number, medium) =
                    (self.random.usize(..self.nodes.len()), self.random.usize(..MAX_DRIVES));
                self.change_drive(number, medium);
            }
        }
        (0..self.random.u64(..3000)).for_each(|_| self.step_under_load());
    }

    /// A cluster that has had backups keeps some if it replaces drives, since that would otherwise lose keys by right.
    fn replan(&mut self) {
        let counts = 1 + usize::from(self.faults.drives)..=self.nodes.len().min(MAX_REPLICAS);
        let before = self.etcd.borrow().map.replicas;
        let replicas = if self.replicas > 1 && self.one_in(4) { self.random.usize(counts) } else { before };
        (replicas != before).then(|| self.record.count("changes of the number of copies"));
        self.plan(replicas);
    }

    pub(super) fn plan(&mut self, replicas: usize) {
        let count = self.nodes.len();
        let load = |_| Ok(Load { capacity: self.random.u64(1..4), ..Load::default() });
        let loads = (0..count).map(load).enumerate().collect();
        let draining = Some(self.random.usize(..=count))
            .filter(|_| replicas < count && (replicas == 1 || self.one_in(4)));
        let drops = self.workload.is_cache && self.one_in(3);
        let etcd = &mut *self.etcd.borrow_mut();
        self.record.count(if etcd.map.unsettled().is_empty() {
            "plans"
        } else {
            "plans that replaced others"
        });
        let next = etcd.map.changed(|map| {
            map.shards
                .iter_mut()
                .enumerate()
                .for_each(|(number, shard)| shard.is_draining = Some(number) == draining);
            map.replicas = replicas;
            map.plan(Goal::Balance, drops, &loads)
        });
        etcd.write(next.unwrap());
    }

    /// As in a rolling upgrade, which waits for every copy before it goes on.
    fn stop(&mut self, number: usize) {
        if !self.has_had_faults {
            self.run_until("every copy", |run| {
                run.etcd.borrow().map.short().is_empty() && run.states().count() == run.nodes.len()
            });
        }
        let Some(state) = self.nodes[number].machine.shard_state.clone() else { return };
        let (boots, began) = (self.nodes[number].boots, self.time());
        state.moves.lock().is_stopping = true;
        let mut busy_at = began;
        while self.time() < (busy_at + Duration::from_millis(750)).min(began + Duration::from_secs(20)) {
            self.step_under_load();
            busy_at = if state.moves.lock().has_left { busy_at } else { self.time() };
        }
        if !self.has_had_faults {
            self.finish_operations();
        }
        if self.nodes[number].boots == boots {
            self.record.count("planned stops");
            self.crash(number);
        }
    }

    /// Removes the drive if it serves, and otherwise brings it back or adds it. The node may crash meanwhile.
    pub(super) fn change_drive(&mut self, number: usize, medium: usize) {
        let Node { machine, boots, .. } = &self.nodes[number];
        let Some(mounter) = machine.mounter.clone() else { return };
        let (media, boots, shard) = (Rc::clone(&machine.media), *boots, &mounter.shard_state.shard);
        let serving =
            shard.drives().find(|(_, drive)| drive.name == medium.to_string() && !drive.has_failed());
        let ios_until_crash =
            if self.faults.crashes && self.one_in(4) { self.random.usize(1..40) } else { usize::MAX };
        let (random, drops) = (self.random.fork(), self.workload.is_cache && self.one_in(3));
        // Where it has the last copy of a slot, that slot stays unavailable.
        let is_last_copy = self.etcd.borrow().map.groups.iter().any(|group| group.copies == [number]);
        let may_replace = self.replicas > 1 && self.one_in(if is_last_copy { 30 } else { 2 });
        let failed = shard.drives().find(|(_, drive)| drive.name == medium.to_string() && drive.has_failed());
        let replaced = failed.map(|(_, drive)| drive.superblock.position).filter(|_| may_replace);
        // A node whose only drive is half formatted has to be formatted anew.
        let ios_until_crash =
            if replaced.is_some() && shard.drive_count() == 1 { usize::MAX } else { ios_until_crash };
        let pause = &mut || {
            self.step_under_load();
            if self.nodes[number].boots == boots { Ok(()) } else { Err(Cause::Stopping) }
        };
        mounter.shard_state.moves.lock().resize_drops = drops;
        let (what, outcome) = match serving {
            Some((_, drive)) => {
                ("removals of drives", mounter.begin_removal(drive.superblock.position, pause))
            }
            None => {
                if std::mem::replace(&mut media[medium].borrow_mut().presence, Presence::Present)
                    == Presence::Gone
                {
                    media[medium].borrow_mut().cut_power();
                }
                let disk = SimulatedDisk { media, id: DriveId(medium), ios_until_crash };
                let mut drive =
                    Arriving { disk, shard_state: Arc::clone(&mounter.shard_state), random, pause };
                let changed = bring_in(&mounter, &mut drive, replaced);
                if drive.disk.ios_until_crash == 0 {
                    self.crash(number);
                }
                changed
            }
        };
        self.record.count(if outcome.is_ok() {
            what
        } else {
            "changes of drives that were refused or cut short"
        });
    }
}

fn bring_in(
    mounter: &Mounter,
    drive: &mut Arriving<'_>,
    replaced: Option<usize>,
) -> (&'static str, Result<(), Cause>) {
    let layout = drive.disk.media[drive.disk.id.0].borrow().layout;
    if let Some(position) = replaced {
        return ("replaced drives", mounter.replace(drive, position, layout));
    }
    match mounter.identify(drive) {
        Ok(own) => ("drives that came back", mounter.remount(drive, own)),
        Err(Cause::Stopping) => ("", Err(Cause::Stopping)),
        Err(_) => ("additions of drives", mounter.add(drive, layout).map(drop)),
    }
}
