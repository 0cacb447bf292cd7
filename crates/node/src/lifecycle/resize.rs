//! Checking an order to add a drive or to remove one, and beginning it. The [coordinator](crate::coordinator) does the rest.

use std::sync::Arc;

use super::error::Cause;
use super::replace::{find_in_config, no_other_drive};
use super::shard_drives::ShardDrives;
use super::{budget, reserve, threads};
use crate::config::Config;
use nvmerail_device::DriveName;
use nvmerail_proto::config::WhenFull;
use nvmerail_proto::stats::DriveStatus;
use nvmerail_proto::text::Size;
use nvmerail_proto::wire::{Resize, ResizePlan};

/// No removal fills a drive beyond this many hundredths, since keys are not spread perfectly evenly.
const FULLEST: u64 = 90;

fn refuse<T>(problem: String) -> Result<T, Cause> {
    Err(Cause::Replace(problem))
}

fn used(drive: &DriveStatus) -> u64 {
    drive.capacity_bytes - drive.free_bytes
}

/// `shards` are in the order of the config. One that has no drive is `None`.
pub(super) fn resize(
    shards: &[Option<Arc<ShardDrives>>],
    config: &Config,
    order: &Resize,
) -> Result<ResizePlan, Cause> {
    if order.drop && config.when_full != WhenFull::Evict {
        return refuse("only a cache may drop its values; leave --drop out".to_owned());
    }
    let listed = find_in_config(config, &order.drive);
    let name = listed.as_ref().map_or(order.drive.clone(), |(_, name)| name.to_string());
    let mut members = shards.iter().enumerate().flat_map(|(place, drives)| {
        let all = drives
            .iter()
            .flat_map(|drives| drives.shard().status().into_iter().map(move |drive| (drives, drive)));
        all.map(move |(drives, drive)| (place, drives, drive))
    });
    let is_named = |(_, _, drive): &(_, _, DriveStatus)| {
        drive.name == name || (drive.error.is_some() && name == format!("position {}", drive.position))
    };
    let found = members.find(is_named);
    if members.any(|member| is_named(&member)) {
        return refuse(format!(
            "several shards have a failed {name}; list the drive in `drives`, and give its name"
        ));
    }
    let (place, drives, (position, bytes_to_move)) = match (found, order.is_removal) {
        (Some((place, drives, drive)), true) => (place, drives, drives.remove(&drive, order)?),
        (None, true) => {
            return refuse(format!("{name} is none of this node's drives; `nvmerail status` lists them"));
        }
        (Some((place, drives, drive)), false) if drives.is_joining(drive.position) => {
            (place, drives, (drive.position, 0))
        }
        (Some(_), false) => {
            return refuse(format!(
                "drive {name} belongs to its shard already; if it has failed, use `nvmerail drive replace`"
            ));
        }
        (None, false) => {
            let (place, name) = listed?;
            let drives = shards[place].as_ref().ok_or_else(|| no_other_drive(place))?;
            (place, drives, drives.add(config, (place, name), order)?)
        }
    };
    if !order.is_dry_run {
        drives.mounter.shard_state.moves.lock().resize_drops = order.drop;
        drives.mounter.shard_state.moves.wake_coordinator();
    }
    Ok(ResizePlan { shard: place, position, bytes_to_move: if order.drop { 0 } else { bytes_to_move } })
}

impl ShardDrives {
    fn is_joining(&self, position: usize) -> bool {
        let routing = self.mounter.shard_state.routing();
        routing.drives.is_resizing() && routing.drives.members().all[position].previous_weight == 0
    }

    /// Returns its position, and about how many bytes will move.
    fn add(
        self: &Arc<Self>,
        config: &Config,
        (place, name): (usize, &DriveName),
        order: &Resize,
    ) -> Result<(usize, u64), Cause> {
        let (shard, members) = (self.shard(), self.mounter.lock(|| self.pause())?.members.clone());
        self.mounter.check_settled(&members)?;
        let position = members.with_a_vacancy().map_or(0, |(_, position)| position);
        threads::check_arena(
            config,
            threads::most_journals(
                shard.positions().chain([position]),
                self.mounter.shard_state.workers().count(),
            ),
        )?;
        let claim = self.wait_for_claim(name)?;
        let memory = shard.positions().map(|at| shard.index_limit(at)).fold(0, u64::saturating_add)
            / (shard.drive_count() as u64 + 1);
        let (mut opened, layout) = self.open_new(&claim, (config, place), memory)?;
        let (own, others) =
            (layout.data_pages().0, members.all.iter().map(|member| member.weight).sum::<u64>());
        let bytes = budget::part(shard.status().iter().map(used).sum(), own, own + others);
        self.check_blank(&mut opened, order.destroy)?;
        if order.is_dry_run {
            return Ok((position, bytes));
        }
        reserve::before_format(&[(opened.drive.clone(), layout)])?;
        let position = self.mounter.add(&mut opened, layout)?;
        self.end_outage(name);
        tracing::info!("drive {name} has taken position {position}, and gets its share of the keys");
        Ok((position, bytes))
    }

    fn remove(&self, drive: &DriveStatus, order: &Resize) -> Result<(usize, u64), Cause> {
        let DriveStatus { name, position, .. } = drive;
        if drive.error.is_some() {
            return self.give_up(drive, order).map(|()| (*position, 0));
        }
        if drive.is_leaving {
            return Ok((*position, used(drive)));
        }
        self.mounter.check_settled(&self.mounter.lock(|| self.pause())?.members)?;
        let others =
            Vec::from_iter(self.shard().status().into_iter().filter(|other| other.position != *position));
        if others.is_empty() {
            return refuse(format!(
                "drive {name} is its shard's only one, so nothing was changed; add another first"
            ));
        }
        let weights: u64 = others.iter().map(|other| self.shard().weight(other.position)).sum();
        for other in others.iter().filter(|_| !order.drop && drive.keys > 0) {
            let [bytes, keys] = [used(drive), drive.keys]
                .map(|all| budget::part(all, self.shard().weight(other.position), weights));
            let lacks = if used(other) + bytes > other.capacity_bytes / 100 * FULLEST {
                format!("{} more, and has {} free", Size(bytes), Size(other.free_bytes))
            } else if other.keys + keys > (other.keys + other.free_keys) * FULLEST / 100 {
                format!("{keys} more keys, and has room for {}", other.free_keys)
            } else {
                continue;
            };
            let fix = if self.mounter.shard_state.when_full == WhenFull::Evict {
                "add --drop"
            } else {
                "delete some values"
            };
            return refuse(format!(
                "there is no room, so nothing was changed: drive {} would get about {lacks}, of which a move leaves a \
                 tenth of the whole alone; add a drive first, or {fix}",
                other.name
            ));
        }
        if !order.is_dry_run {
            self.mounter.begin_removal(*position, || self.pause())?;
            tracing::info!("drive {name} is being emptied");
        }
        Ok((*position, used(drive)))
    }

    /// For a drive that does not serve.
    fn give_up(&self, DriveStatus { name, position, .. }: &DriveStatus, order: &Resize) -> Result<(), Cause> {
        let (shard, moves) = (self.shard(), &self.mounter.shard_state.moves);
        if !order.accept_data_loss {
            return refuse(format!(
                "drive {name} does not serve, so its keys cannot be moved; bring it back, or add --accept-data-loss to give them up"
            ));
        }
        if order.drive != format!("position {position}")
            && shard.drive_at(*position).is_err_and(|missing| missing.is_guess)
        {
            return refuse(format!(
                "several drives are missing, and which held which position is only a guess; put back any that works, or name one as \"position {position}\""
            ));
        }
        if order.is_dry_run {
            return Ok(());
        }
        moves.lock().given_up.push(*position);
        moves.wake_coordinator();
        while moves.lock().given_up.contains(position) {
            self.pause()?;
        }
        match shard.positions().any(|other| other == *position) {
            true => refuse(format!(
                "drive {name} was not taken out: it has come back, no other serves, or another is out while keys move; see `nvmerail status`"
            )),
            false => Ok(()),
        }
    }
}
