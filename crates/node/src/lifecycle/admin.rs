//! The admin thread: it closes failed drives, and carries out the requests that would block a worker.

use std::sync::Arc;
use std::time::Duration;

use super::control::Control;
use super::error::Cause;
use super::hardware;
use super::replace::{DriveReplacer, find_in_config, no_other_drive, reread_config};
use crate::config::Config;
use crate::worker::{AdminReply, AdminRequest, ShardState};
use nvmerail_device::Drives;
use nvmerail_proto::wire::{Replacement, Status};

pub(super) const TICK: Duration = Duration::from_millis(250);

pub(super) struct AdminThread {
    config: Config,
    control: Arc<Control>,
    shards: Vec<(Arc<ShardState>, Option<DriveReplacer>)>,
}

impl AdminThread {
    pub fn new(config: Config, control: Arc<Control>) -> Self {
        Self { config, control, shards: Vec::new() }
    }

    /// In the order of the config.
    pub fn add_shard(&mut self, shard_state: Arc<ShardState>, drives: Arc<Drives>) {
        let newest = shard_state.shard.drives().next().map(|(_, drive)| drive.superblock.clone());
        let control = Arc::clone(&self.control);
        let replacer = newest.map(|newest| DriveReplacer {
            shard_state: Arc::clone(&shard_state),
            drives,
            control,
            newest,
        });
        self.shards.push((shard_state, replacer));
    }

    /// A request may come through any shard, whichever the drive belongs to.
    pub fn tick(&mut self) {
        for shard in 0..self.shards.len() {
            while let Some((request, requester)) = self.shards[shard].0.next_admin_request() {
                let reply = self.carry_out(request, shard);
                self.shards[shard].0.reply(requester, reply);
            }
        }
        self.shards.iter().flat_map(|(_, replacer)| replacer).for_each(DriveReplacer::close_failed_drives);
    }

    fn carry_out(&mut self, request: AdminRequest, shard: usize) -> AdminReply {
        match request {
            AdminRequest::Replace(request) => {
                let outcome = reread_config(&self.config).and_then(|config| self.replace(&config, &request));
                AdminReply::Position(outcome.map_err(|cause| Status::Io.because(cause.to_string())))
            }
            AdminRequest::Hardware { hosts, capacity } => {
                let drives = self.shards[shard].1.iter().flat_map(|replacer| replacer.drives.attachments());
                let bytes = serde_json::json!(hardware::describe(&hosts, drives)).to_string().into_bytes();
                AdminReply::Document { bytes, capacity }
            }
        }
    }

    /// Returns the position that the drive took.
    pub fn replace(&mut self, config: &Config, request: &Replacement) -> Result<usize, Cause> {
        let listed = find_in_config(config, request)?;
        let (shard_state, replacer) = &mut self.shards[listed.0];
        let replacer = replacer.as_mut().ok_or_else(|| no_other_drive(shard_state.assignment.number))?;
        replacer.replace(config, listed, request)
    }
}
