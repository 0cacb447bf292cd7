//! Putting a new drive in the position of a failed one.
//!
//! Nothing is written until the new drive has passed every check here. The [`Mounter`](super::mounter::Mounter) does the rest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::contents::{contents, refuse_if_owned};
use super::error::Cause;
use super::format::is_same;
use super::mounter::Incoming;
use super::remount::Failures;
use super::reserve;
use super::shard_drives::{Claim, Opened, ShardDrives};
use crate::config::Config;
use nvmerail_device::{Disk, DriveName, PageCount};
use nvmerail_proto::text::Size;
use nvmerail_proto::wire::Replacement;
use nvmerail_store::{Layout, Superblock};

/// Long enough for a failed drive of the same name to close, or for one try at bringing it back.
const CLAIM_WAIT: Duration = Duration::from_secs(30);

/// Only the node's own config can name a drive, so a client cannot aim a replacement at any other file.
pub(super) fn reread_config(running: &Config) -> Result<Config, Cause> {
    let config = running.source.as_ref().map_or_else(|| Ok(running.clone()), Config::load)?;
    let [now, before] =
        [&config, running].map(|config| Vec::from_iter(config.shards.iter().map(|shard| &shard.listen)));
    if now != before && now.len().max(before.len()) > 1 {
        let problem =
            "the config's shards or their `listen` have changed since the start; change only `drives`";
        return Err(Cause::Replace(problem.to_owned()));
    }
    Ok(config)
}

/// The config's drive that the user means, and the place of its shard.
pub(super) fn find_in_config<'a>(config: &'a Config, drive: &str) -> Result<(usize, &'a DriveName), Cause> {
    let named: DriveName = drive.parse().map_err(|error| Cause::Replace(format!("{error}")))?;
    let shards = config.shards.iter().enumerate();
    let drives = shards.flat_map(|(index, shard)| shard.drives.iter().map(move |drive| (index, drive)));
    let ends_with_it = |(_, drive): &(_, &DriveName)| matches!((drive, &named), (DriveName::Path(whole), DriveName::Path(end)) if whole.ends_with(end));
    let by_end: Vec<_> = drives.clone().filter(ends_with_it).collect();
    let only_by_end = by_end.first().copied().filter(|_| by_end.len() == 1);
    drives.clone().find(|(_, drive)| is_same(drive, &named)).or(only_by_end).ok_or_else(|| {
        Cause::Replace(format!(
            "the node's config does not list {named}; put it in its shard's `drives` first"
        ))
    })
}

pub(super) fn no_other_drive(shard: usize) -> Cause {
    Cause::Replace(format!(
        "the shard has no other drive; make it anew with `nvmerail format --shard {shard}`, and restart the node"
    ))
}

impl ShardDrives {
    /// `name` is a drive of the config's shard at `place`. Returns the position that it took.
    pub fn replace(
        self: &Arc<Self>,
        config: &Config,
        (place, name): (usize, &DriveName),
        replacement: &Replacement,
    ) -> Result<usize, Cause> {
        let shard = &config.shards[place];
        let claim = self.wait_for_claim(name)?;
        if self.is_serving(name) {
            return Err(Cause::Replace(format!(
                "drive {name} is serving, so there is nothing to replace; name the new drive"
            )));
        }
        let position = self.choose_position(&name.to_string(), replacement.position)?;
        if shard.drives.len() > self.shard().drive_count() {
            return Err(Cause::Replace(
                "`drives` lists one too many; take the failed drive out of it".to_owned(),
            ));
        }
        let (drive, newest) = (name.to_string(), self.mounter.lock(|| self.pause())?.clone());
        let (mut opened, layout) =
            self.open_new(&claim, (config, place), self.shard().index_limit(position))?;
        refuse_member(&newest, opened.disk(), &drive, position, replacement.destroy)?;
        self.check_blank(&mut opened, replacement.destroy)?;
        reserve::before_format(&[(opened.drive.clone(), layout)])?;

        let usual = PageCount(newest.members.all[position].weight).bytes();
        if layout.data_bytes() < usual {
            let (has, usual) = (Size(layout.data_bytes()), Size(usual));
            tracing::warn!(
                "drive {name} has room for {has} but gets the keys of a drive of {usual}, so it will fill first"
            );
        }
        self.mounter.replace(&mut opened, position, layout)?;
        self.with_outage(&claim.name, |outage| outage.failures = Failures::default());
        self.end_outage(&claim.name);
        self.give_up_on_all_but(&shard.drives);
        tracing::warn!(
            "drive {name} has taken position {position}, and holds none of the keys that were there"
        );
        Ok(position)
    }

    /// Opens a drive for the config's shard at `place`, whose keys may take `memory`. It writes nothing.
    pub fn open_new(
        &self,
        claim: &Claim,
        (config, place): (&Config, usize),
        memory: u64,
    ) -> Result<(Opened<'_>, Layout), Cause> {
        let mut opened = self.open(claim, &Vec::from_iter(config.drives().cloned()))?;
        let drive = opened.drive.clone();
        let max_keys =
            config.shards[place].max_keys.unwrap_or_else(|| Layout::default_max_keys(drive.pages(), memory));
        let layout = Layout::plan(drive.pages(), Some(max_keys))
            .map_err(|error| Cause::Store { drive: opened.name(), error })?;
        refuse_if_owned(&drive, opened.disk())?;
        Ok((opened, layout))
    }

    pub fn check_blank(&self, opened: &mut Opened<'_>, destroy: bool) -> Result<(), Cause> {
        let drive = opened.drive.clone();
        if !destroy
            && let Some(what) = contents(&self.drives, &drive, opened.disk(), || self.control.is_stopping())?
        {
            let name = drive.name();
            return Err(Cause::Replace(format!(
                "drive {name} holds {what}, so nothing was changed; to erase it, add --destroy"
            )));
        }
        Ok(())
    }

    pub fn wait_for_claim(self: &Arc<Self>, name: &DriveName) -> Result<Claim, Cause> {
        let deadline = Instant::now() + CLAIM_WAIT;
        while Instant::now() < deadline {
            match self.try_claim(name) {
                Some(claim) => return Ok(claim),
                None => self.pause()?,
            }
        }
        Err(Cause::Replace(format!(
            "the node is still closing, recovering or checking drive {name}; see `nvmerail status`, and try again"
        )))
    }

    fn choose_position(&self, name: &str, asked: Option<usize>) -> Result<usize, Cause> {
        let shard = self.shard();
        let failed: Vec<_> = shard.status().into_iter().filter(|drive| drive.error.is_some()).collect();
        let is_certain = |position| !shard.drive_at(position).is_err_and(|vacancy| vacancy.is_guess);
        let chosen = match (asked, &failed[..]) {
            (Some(position), _) => failed.iter().find(|drive| drive.position == position),
            (None, [only]) => Some(only),
            (None, _) => failed.iter().find(|drive| drive.name == name && is_certain(drive.position)),
        };
        let positions: Vec<_> = failed.iter().map(|drive| drive.position).collect();
        chosen.map(|drive| drive.position).ok_or_else(|| {
            Cause::Replace(match positions[..] {
                [] => "every drive is serving, so there is nothing to replace".to_owned(),
                _ if !positions.iter().all(|&position| is_certain(position)) => format!(
                    "the failed positions are {positions:?}, and which drive held which is only a guess; first put \
                     back any that still works, since the wrong one would be shut out for good, or pick one with --position"
                ),
                _ => format!("the failed positions are {positions:?}; pick one of them with --position"),
            })
        })
    }
}

/// One of our own drives may be erased only on purpose, and only to fill its own position.
fn refuse_member(
    newest: &Superblock,
    disk: &mut dyn Disk,
    name: &str,
    position: usize,
    destroy: bool,
) -> Result<(), Cause> {
    let is_member =
        |own: &Superblock| own.shard == newest.shard && newest.members.has_drive(own.position, &own.members);
    let advice = match Superblock::read(disk).ok().filter(is_member).map(|own| own.position) {
        Some(own) if own != position => format!("{own}, not {position}; name another drive"),
        Some(own) if !destroy => {
            format!("{own}; see in `nvmerail status` why it has not come back, or add --destroy to erase it")
        }
        _ => return Ok(()),
    };
    Err(Cause::Replace(format!("nothing was changed: drive {name} is this node's own, of position {advice}")))
}
