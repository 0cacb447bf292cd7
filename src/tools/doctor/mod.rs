//! `doctor`: what a machine has, the most that each shard can move, and what holds it back.
//!
//! It only reads. `survey` gathers the facts, and each check is a function of them.

mod check;
mod drives;
mod links;
mod nics;
mod process;
mod survey;
#[cfg(test)]
mod tests;
mod this_process;
mod tree;
mod workers;

use std::fmt;

use serde::Serialize;

use self::check::{Check, Status};
use self::survey::{Shard, Survey};
use self::this_process::Process;
use self::tree::Branch;
use super::ToolError;
use crate::config::Config;
use crate::host::machine::Machine;
use crate::host::topology::Topology;
use crate::text::{count, one_line};

#[derive(Serialize)]
pub struct Report {
    machine: Machine,
    tree: Vec<Branch>,
    shards: Vec<Shard>,
    checks: Vec<Check>,
}

pub fn examine(config: Option<&Config>) -> Result<Report, ToolError> {
    Ok(Report::of(Survey::take(&Topology::of_this_machine(), &Process::this(config)?, config)?))
}

impl Report {
    fn of(survey: Survey<'_>) -> Self {
        let kinds = [links::checks, workers::checks, drives::checks, nics::checks, process::checks];
        let checks = kinds.iter().flat_map(|checks| checks(&survey)).collect();
        Self { machine: Machine::this(), tree: tree::grow(&survey), shards: survey.shards, checks }
    }

    pub fn outcome(&self) -> Result<(), ToolError> {
        match self.checks.iter().filter(|check| check.status == Status::Fail).count() {
            0 => Ok(()),
            failed => Err(ToolError::Wrong(format!("{} failed; each has its fix", count(failed, "check")))),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", self.machine)?;
        self.tree.iter().try_for_each(|branch| write!(f, "{branch}"))?;
        writeln!(f)?;
        self.shards.iter().try_for_each(|shard| writeln!(f, "{}", one_line(&shard.to_string())))?;
        writeln!(f)?;
        self.checks.iter().try_for_each(|check| write!(f, "{check}"))
    }
}
