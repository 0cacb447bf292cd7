//! Running the rounds. Each runs every arm once.

use std::sync::Arc;
use std::time::Instant;

use super::agent::AgentRequest;
use super::arms::{Arm, Step};
use super::order;
use super::readings::Readings;
use super::run::{Environment, Run};
use super::samples::{Point, Samples, Series, Skipped, points};
use super::schedule::{Schedule, time_of_a_run};
use super::settings::{Setting, Settings};
use crate::bench::{self, Plan, Recipe};
use crate::{ToolError, progress};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::text::{Size, count};

/// The arms that have not had their first run.
pub enum Candidates {
    Arms(Vec<Arm>),
    Ladder(Vec<Step>),
}

impl Candidates {
    /// Of a ladder, the most that it can have.
    pub fn count(&self) -> usize {
        match self {
            Self::Arms(arms) => arms.len(),
            Self::Ladder(steps) => steps.iter().filter(|step| step.obstacle.is_none()).count(),
        }
    }
}

pub struct Experiment<'a> {
    pub environment: Environment,
    pub plan: &'a Plan,
    pub schedule: Schedule,
    pub samples: Samples,
}

/// The working set of one size, and what is run on it.
struct Dataset {
    recipe: Recipe,
    points: Vec<Point>,
}

impl Experiment<'_> {
    pub fn run(&mut self, candidates: Candidates) -> Result<(), ToolError> {
        let loader = match &candidates {
            Candidates::Arms(arms) => {
                arms.iter().try_for_each(|arm| {
                    self.environment.check(&arm.settings).map(drop).map_err(name_arm(&arm.name))
                })?;
                arms[0].clone()
            }
            Candidates::Ladder(steps) => Arm {
                name: steps[0].name.to_owned(),
                settings: Settings::default().with(&steps[0].choices[0]),
                baselines: Vec::new(),
            },
        };
        let mut candidates = Some(candidates);
        self.plan.sizes.iter().try_for_each(|&size| self.run_size(size, &loader, candidates.take()))
    }

    /// Stores the working set once, with the settings of `loader`, so that all arms read the same blocks.
    fn run_size(
        &mut self,
        size: usize,
        loader: &Arm,
        candidates: Option<Candidates>,
    ) -> Result<(), ToolError> {
        let mut run = self
            .environment
            .start_node(&loader.settings, None, &self.plan.interrupted)
            .map_err(name_arm(&loader.name))?;
        let shards = run.started.status.shards.iter();
        let keys =
            self.plan.keys.unwrap_or_else(|| bench::default_keys(shards, 2 * self.plan.overwrites(), size));
        let dataset = Dataset {
            recipe: Recipe::new(size, keys, run.started.tags.clone()),
            points: points(self.plan, size, keys),
        };
        tracing::info!("storing {} of {}", count(keys, "value"), Size::of(size));
        let stored = run.node.ask::<()>(&AgentRequest::Store(dataset.recipe.clone()));
        drop(run);
        let measured = stored.and_then(|()| self.run_rounds(&dataset, candidates));

        tracing::info!("removing them");
        let removal = self.environment.start_node(&loader.settings, None, &Arc::default());
        let removed = removal.and_then(|mut run| run.node.ask(&AgentRequest::Remove(dataset.recipe.clone())));
        let (prefix, count) = (dataset.recipe.prefix(), keys);
        ToolError::both(
            measured,
            removed.map_err(|cause| ToolError::Leftovers { count, prefix, cause: cause.to_string() }),
        )
    }

    fn run_rounds(&mut self, dataset: &Dataset, candidates: Option<Candidates>) -> Result<(), ToolError> {
        let first = usize::from(candidates.is_some());
        match candidates {
            Some(Candidates::Arms(arms)) => self.admit(arms, dataset)?,
            Some(Candidates::Ladder(steps)) => self.climb(steps, dataset)?,
            None => {}
        }
        let arms = self.samples.series.len();
        if std::mem::replace(&mut self.schedule.arms, arms) != arms {
            self.schedule.announce(self.plan);
        }
        self.samples.add_notes(self.schedule.imbalance());
        for round in first..self.schedule.rounds() {
            if let Some(place) = order::lead_in(arms, round) {
                let run = self.start(place)?;
                self.perform(run, place, &format!("before round {}", round + 1), round, dataset)?;
            }
            for place in order::of_round(arms, round) {
                let run = self.start(place)?;
                self.measure(run, place, round, dataset)?;
            }
        }
        Ok(())
    }

    fn start(&mut self, place: usize) -> Result<Run, ToolError> {
        let Arm { name, settings, .. } = &self.samples.series[place].arm;
        self.environment.start(settings).map_err(name_arm(name))
    }

    /// The first round of arms that must all work.
    fn admit(&mut self, arms: Vec<Arm>, dataset: &Dataset) -> Result<(), ToolError> {
        for arm in arms {
            let run = self.environment.start(&arm.settings).map_err(name_arm(&arm.name))?;
            let (backend, varied) = (run.started.status.backend, &arm.settings.0);
            if let Some(setting) = varied.keys().find(|setting| setting.needs_a_ring())
                && !backend.has_a_ring()
            {
                let problem = format!("{} does nothing on the {backend} backend", setting.name());
                if !varied.contains_key(&Setting::Backend) {
                    return Err(ToolError::Usage(problem + "; add --vary backend=uring"));
                }
                self.samples.add_notes([problem + ", so its arms there are A/A controls"]);
            }
            self.enter(arm, run, dataset)?;
        }
        Ok(())
    }

    /// The first round of the ladder. A step is taken if the node starts with it.
    fn climb(&mut self, steps: Vec<Step>, dataset: &Dataset) -> Result<(), ToolError> {
        let mut reached = Settings::default();
        'steps: for Step { name, choices, obstacle } in steps {
            let mut reasons = Vec::from_iter(obstacle.map(str::to_owned));
            for settings in choices.iter().filter(|_| obstacle.is_none()).map(|choice| reached.with(choice)) {
                match self.environment.start(&settings) {
                    Ok(run) => {
                        let notes =
                            reasons.iter().map(|why| format!("{name}: took the next best, since {why}"));
                        self.samples.add_notes(notes);
                        let baselines = Vec::from_iter(self.samples.series.len().checked_sub(1));
                        let arm = Arm { name: name.to_owned(), settings: settings.clone(), baselines };
                        self.enter(arm, run, dataset)?;
                        reached = settings;
                        continue 'steps;
                    }
                    Err(ToolError::Interrupted) => return Err(ToolError::Interrupted),
                    Err(error) => reasons.push(error.to_string()),
                }
            }
            self.samples.skipped.push(Skipped { name: name.to_owned(), reason: reasons.join("; and ") });
        }
        // Also compare the last step with the first.
        if let [_, _, .., top] = &mut self.samples.series[..] {
            top.arm.baselines.push(0);
        }
        Ok(())
    }

    fn enter(&mut self, arm: Arm, run: Run, dataset: &Dataset) -> Result<(), ToolError> {
        self.samples.series.push(Series { arm, node: run.started.status.clone(), points: Vec::new() });
        self.measure(run, self.samples.series.len() - 1, 0, dataset)
    }

    fn measure(&mut self, run: Run, place: usize, round: usize, dataset: &Dataset) -> Result<(), ToolError> {
        let label = format!("round {} of {}", round + 1, self.schedule.rounds());
        let readings = self.perform(run, place, &label, round, dataset)?;
        let series = &mut self.samples.series[place];
        dataset.points.iter().zip(readings).for_each(|(point, readings)| series.add(*point, readings));
        Ok(())
    }

    /// Returns the readings of each point.
    fn perform(
        &mut self,
        mut run: Run,
        place: usize,
        label: &str,
        round: usize,
        dataset: &Dataset,
    ) -> Result<Vec<Readings>, ToolError> {
        let series = &self.samples.series[place];
        let name = series.arm.name.clone();
        series
            .check_same(&run.started.status)
            .and_then(|()| run.connect(&self.environment))
            .map_err(name_arm(&name))?;
        // Within a round, all arms pick the same keys in the same order.
        let measure = |(index, point): (usize, &Point)| {
            let seed = ((round << 16 | index) as u64) << 16;
            run.measure(&dataset.recipe, point.workload, point.time(self.plan), seed)
        };
        let (began, expected) =
            (Instant::now(), time_of_a_run(self.plan, dataset.points[0].workload.size_bytes));
        let readings: Result<_, _> = progress::show(
            &format!("{label}: {name}"),
            || (narrow(began.elapsed().as_micros() * 1000 / expected.as_micros().max(1)), String::new()),
            || dataset.points.iter().enumerate().map(measure).collect(),
        );
        self.samples.add_notes(run.started.status.notes.drain(..).chain(run.started.notes.drain(..)));
        readings.map_err(name_arm(&name))
    }
}

fn name_arm(arm: &str) -> impl Fn(ToolError) -> ToolError {
    move |error| match error {
        ToolError::Wrong(problem) => ToolError::Wrong(format!("{arm}: {problem}")),
        other => other,
    }
}
