//! `compare`: which of some settings is faster on this machine, by how much, and why.
//!
//! The arms run in turn on the same stored values, a fresh process for every run. One run is one
//! sample, and two arms are compared by the ratios of their runs in the same round.

pub mod agent;
mod arms;
mod experiment;
mod limit;
mod network;
mod order;
mod readings;
mod report;
mod run;
mod samples;
mod schedule;
mod scratch;
mod settings;
mod statistics;

use std::path::PathBuf;
use std::sync::Arc;

pub use network::{NetworkOptions, Transport};
pub use report::Report;
pub use settings::Variation;

use itertools::Itertools;

use self::experiment::{Candidates, Experiment};
use self::report::Method;
use self::run::Environment;
use self::samples::Samples;
use self::schedule::Schedule;
use crate::ToolError;
use crate::bench::Plan;
use crate::drivers::Drivers;
use crate::system::machine::Machine;
use nvmerail_node::config::Config;

pub struct Comparison {
    /// With none, it runs on temporary files in `scratch`.
    pub config: Option<PathBuf>,
    pub scratch: Option<PathBuf>,
    /// With none, it climbs the ladder.
    pub variations: Vec<Variation>,
    /// With none, as many as balance the order.
    pub pairs: Option<usize>,
    pub plan: Plan,
    pub network: NetworkOptions,
}

impl Comparison {
    /// The report has the runs that finished, whatever the outcome.
    pub fn run(mut self) -> Result<(Report, Result<(), ToolError>), ToolError> {
        self.tidy_plan();
        let arms = (!self.variations.is_empty()).then(|| arms::combinations(&self.variations));
        let arms = arms.transpose()?;
        self.network.check(self.config.is_some())?;
        let given = self.config.as_ref().map(Config::load).transpose()?;
        let candidates =
            arms.map_or_else(|| Candidates::Ladder(arms::ladder(given.as_ref())), Candidates::Arms);
        let schedule = Schedule { arms: candidates.count(), pairs: self.pairs };
        schedule.announce(&self.plan);
        let (_folder, config_path) = match &self.config {
            Some(path) => (None, path.clone()),
            None => scratch::create(self.scratch.as_deref(), &self.plan, self.network.listen.as_ref())
                .map(|(folder, path)| (Some(folder), path))?,
        };
        let config = given.map_or_else(|| Config::load(&config_path), Ok)?;
        let (network, drivers) = (self.network.network(&config)?, Drivers::survey(&config)?);
        let method = Method {
            machine: Machine::this(),
            drives: config.drives().map(ToString::to_string).collect(),
            transport: network
                .as_ref()
                .map_or("local".to_owned(), |network| network.listen[0].scheme().to_string()),
            client: self.network.client.clone(),
            pairs: schedule.rounds(),
            seconds_per_run: self.plan.time.as_secs_f64(),
        };
        let environment = Environment {
            config_path,
            config,
            drivers,
            network,
            interrupted: Arc::clone(&self.plan.interrupted),
        };
        let mut experiment =
            Experiment { environment, plan: &self.plan, schedule, samples: Samples::default() };
        let measured = experiment.run(candidates);
        let method = Method { pairs: experiment.schedule.rounds(), ..method };
        let report = Report::new(method, &experiment.samples, measured.is_ok());
        Ok((report, ToolError::both(measured, experiment.environment.drivers.restore())))
    }

    /// Depths go upwards, and a workload that is named twice is run once.
    fn tidy_plan(&mut self) {
        let Plan { mixes, sizes, depths, .. } = &mut self.plan;
        *mixes = mixes.iter().copied().unique().collect();
        *sizes = sizes.iter().copied().unique().collect();
        *depths = depths.iter().copied().sorted().dedup().collect();
    }
}
