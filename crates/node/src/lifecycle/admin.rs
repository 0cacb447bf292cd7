//! The slow work of a running node: closing failed drives, and the orders that would block a worker.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Control;
use super::error::Cause;
use super::replace::{DriveReplacer, listed_as, nothing_to_join};
use crate::config::Config;
use crate::worker::{Order, ShardState};
use nvmerail_device::Drives;
use nvmerail_proto::wire::{Replacement, Status};
use nvmerail_sys::host::ceiling::{Ceiling, Hardware, Source};
use nvmerail_sys::host::nic::Interface;
use nvmerail_sys::host::pci::Route;
use nvmerail_sys::host::port::Port;
use nvmerail_sys::host::topology::Topology;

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
    pub fn add_shard(&mut self, shared: Arc<ShardState>, drives: Arc<Drives>) {
        let newest = shared.shard.holders().next().map(|(_, drive)| drive.superblock.clone());
        let control = Arc::clone(&self.control);
        let replacer =
            newest.map(|newest| DriveReplacer { shared: Arc::clone(&shared), drives, control, newest });
        self.shards.push((shared, replacer));
    }

    pub fn close_failed_drives(&self) {
        self.shards
            .iter()
            .filter_map(|(_, replacer)| replacer.as_ref())
            .for_each(DriveReplacer::close_failed_drives);
    }

    /// An order may come through any shard, whichever the drive belongs to.
    pub fn carry_out_orders(&mut self) {
        for shard in 0..self.shards.len() {
            while let Some((order, requester)) = self.shards[shard].0.next_order() {
                let shared = Arc::clone(&self.shards[shard].0);
                match order {
                    Order::Replace(order) => {
                        let outcome = self.reread_config().and_then(|config| self.replace(&config, &order));
                        shared.answer(
                            requester,
                            outcome.map_err(|cause| Status::Io.because(cause.to_string())),
                        );
                    }
                    Order::Survey { hosts, capacity } => {
                        let document = serde_json::json!(self.survey(shard, &hosts)).to_string();
                        shared.answer_survey(requester, document.into_bytes(), capacity);
                    }
                }
            }
        }
    }

    /// The ports that have the addresses in `hosts`, and the ceiling of the shard's drives.
    fn survey(&self, shard: usize, hosts: &str) -> Hardware {
        let topology = Topology::of_this_machine();
        let nics = hosts.split(' ').filter_map(|host| Interface::with_address(host.parse().ok()?));
        let names = BTreeSet::from_iter(nics.map(|nic| nic.name));
        let route = |(name, place)| match topology.pci_devices(&place)[..] {
            [card] => (name, Route::of(&topology, card)),
            _ => (name, None),
        };
        let routes: Vec<_> = self.shards[shard]
            .1
            .iter()
            .flat_map(|replacer| replacer.drives.attachments())
            .map(route)
            .collect();
        let sources: Vec<_> =
            routes.iter().map(|(name, route)| Source::drive(name, route.as_ref())).collect();
        Hardware {
            ports: names.iter().map(|name| Port::of(&topology, name)).collect(),
            drives: Ceiling::of(&sources),
        }
    }

    /// Only the node's own config can name a drive, so a client cannot aim it at any other file.
    fn reread_config(&self) -> Result<Config, Cause> {
        let config = self.config.source.as_ref().map_or_else(|| Ok(self.config.clone()), Config::load)?;
        if !config.shards.iter().map(|shard| &shard.listen).eq(self
            .config
            .shards
            .iter()
            .map(|shard| &shard.listen))
            && config.shards.len().max(self.shards.len()) > 1
        {
            let problem =
                "the config's shards or their `listen` have changed since the start; change only `drives`";
            return Err(Cause::Replace(problem.to_owned()));
        }
        Ok(config)
    }

    /// Returns the position that the drive took.
    pub fn replace(&mut self, config: &Config, order: &Replacement) -> Result<usize, Cause> {
        let listed = listed_as(config, order)?;
        let (shared, replacer) = &mut self.shards[listed.0];
        replacer
            .as_mut()
            .ok_or_else(|| nothing_to_join(shared.assignment.number))?
            .replace(config, listed, order)
    }
}
