//! One run of one arm: a fresh node, and for each workload a warm-up and then a measurement.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::agent::{Agent, AgentRequest, Connection, Started};
use super::network::Network;
use super::readings::Readings;
use super::settings::Settings;
use crate::ToolError;
use crate::bench::{MAX_WARM_UP, Outcome, Recipe, Workload};
use crate::drivers::Drivers;
use nvmerail_node::config::Config;
use nvmerail_proto::config::Address;

/// What all runs share.
pub struct Environment {
    pub config_path: PathBuf,
    pub config: Config,
    pub drivers: Drivers,
    pub network: Option<Network>,
    pub interrupted: Arc<AtomicBool>,
}

pub struct Run {
    /// Dropped first, so that it does not see the node go.
    client: Option<Agent>,
    pub node: Agent,
    pub started: Started,
}

pub fn warm_up(time: Duration) -> Duration {
    MAX_WARM_UP.min(time / 5)
}

impl Environment {
    /// Finds what would keep an arm from starting, as far as that shows without trying.
    pub fn check(&self, settings: &Settings) -> Result<Config, ToolError> {
        let config = settings.applied_to(&self.config)?;
        self.drivers.check(&config).map(|()| config)
    }

    /// With no `listen`, the node makes its own load.
    pub fn start_node(
        &mut self,
        settings: &Settings,
        listen: Option<Vec<Address>>,
        interrupted: &Arc<AtomicBool>,
    ) -> Result<Run, ToolError> {
        let backend = self.check(settings)?.backend;
        self.drivers.give_to(backend)?;
        let mut node = Agent::here(Some(&self.config_path), interrupted)?;
        let started = node.ask(&AgentRequest::Start { settings: settings.clone(), listen })?;
        Ok(Run { client: None, node, started })
    }

    pub fn start(&mut self, settings: &Settings) -> Result<Run, ToolError> {
        let listen = self.network.as_ref().map(|network| network.listen.clone());
        self.start_node(settings, listen, &Arc::clone(&self.interrupted))
    }
}

impl Run {
    /// Starts the client, if the route has one.
    pub fn connect(&mut self, environment: &Environment) -> Result<(), ToolError> {
        let Some(network) = &environment.network else { return Ok(()) };
        let client = self.client.insert(match &network.client {
            Some(wrapper) => Agent::through(wrapper, &environment.interrupted)?,
            None => Agent::here(None, &environment.interrupted)?,
        });
        let status = &self.started.status;
        let connection = Connection {
            url: status.shards[0].listen[0].to_string(),
            taken_cpus: status.workers().map(|worker| worker.cpu).collect(),
            ..network.connection.clone()
        };
        self.started.notes.extend(client.ask::<Vec<String>>(&AgentRequest::Connect(connection))?);
        Ok(())
    }

    pub fn measure(
        &mut self,
        recipe: &Recipe,
        workload: Workload,
        time: Duration,
        seed: u64,
    ) -> Result<Readings, ToolError> {
        let load = |time, seed| AgentRequest::Load { recipe: recipe.clone(), workload, time, seed };
        let (_, system_calls) = self.watch(&load(warm_up(time), !seed), true)?;
        let (outcome, costs) = self.watch(&load(time, seed), false)?;
        if outcome.figures.ops == 0 {
            return Err(ToolError::Usage(format!("no {workload} ended within --time; raise it")));
        }
        let mut readings = Readings::of(&outcome, workload.rate.is_some());
        readings.0.extend(costs.0.into_iter().chain(system_calls.0));
        Ok(readings)
    }

    /// The load starts and ends with nothing in flight, so the counts belong to exactly its operations.
    fn watch(&mut self, load: &AgentRequest, system_calls: bool) -> Result<(Outcome, Readings), ToolError> {
        self.node.ask::<()>(&AgentRequest::Watch { system_calls })?;
        let outcome: Outcome = self.client.as_mut().unwrap_or(&mut self.node).ask(load)?;
        if let Some(error) = outcome.first_error {
            return Err(ToolError::Wrong(format!("an operation failed: {error}")));
        }
        let readings =
            self.node.ask(&AgentRequest::Read { ops: outcome.figures.ops, seconds: outcome.seconds })?;
        Ok((outcome, readings))
    }
}
