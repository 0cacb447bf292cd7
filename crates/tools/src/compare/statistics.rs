//! The ratio of two arms from their paired runs, with its 95% interval.
//!
//! A pair's two runs are neighbours in time, so their ratio cancels the machine's drift. The mean of
//! the ratios' logarithms gets Student's t interval.

use distrs::StudentsT;
use serde::Serialize;

const CONFIDENCE: f64 = 0.95;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Higher,
    Lower,
    Inconclusive,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Estimate {
    /// b over a: the geometric mean over the pairs.
    pub ratio: f64,
    pub low: f64,
    pub high: f64,
    pub verdict: Verdict,
    pub pairs: usize,
}

impl Estimate {
    /// `None` with fewer than two pairs, or with a figure that is not above zero.
    pub fn of(pairs: impl IntoIterator<Item = (f64, f64)>) -> Option<Self> {
        let logs: Vec<_> = pairs.into_iter().map(|(a, b)| b.ln() - a.ln()).collect();
        (logs.len() >= 2 && logs.iter().all(|log| log.is_finite())).then_some(())?;
        let (count, centre) = (logs.len() as f64, mean(&logs));
        let variance = logs.iter().map(|log| (log - centre).powi(2)).sum::<f64>() / (count - 1.0);
        let margin = StudentsT::ppf(0.5 + CONFIDENCE / 2.0, count - 1.0) * (variance / count).sqrt();
        let (low, high) = ((centre - margin).exp(), (centre + margin).exp());
        let verdict = match (low > 1.0, high < 1.0) {
            (true, _) => Verdict::Higher,
            (_, true) => Verdict::Lower,
            _ => Verdict::Inconclusive,
        };
        Some(Self { ratio: centre.exp(), low, high, verdict, pairs: logs.len() })
    }
}

/// The geometric mean of `some` over that of `others`, if the two groups lie wholly apart and a t-test
/// agrees. All `tests` that are made together raise a false alarm in at most one experiment of twenty.
pub fn gap(some: &[f64], others: &[f64], tests: usize) -> Option<f64> {
    let [some, others] = [some, others].map(|group| group.iter().map(|value| value.ln()).collect::<Vec<_>>());
    let lies_above = |high: &[f64], low: &[f64]| high.iter().all(|high| low.iter().all(|low| high > low));
    let is_apart = lies_above(&some, &others) || lies_above(&others, &some);
    (some.len() >= 2 && others.len() >= 2 && is_apart).then_some(())?;
    let squares = |logs: &[f64]| {
        let centre = mean(logs);
        logs.iter().map(|log| (log - centre).powi(2)).sum::<f64>()
    };
    let (few, many) = (some.len() as f64, others.len() as f64);
    let freedom = few + many - 2.0;
    let error = ((squares(&some) + squares(&others)) / freedom * (1.0 / few + 1.0 / many)).sqrt();
    let margin = StudentsT::ppf(1.0 - (1.0 - CONFIDENCE) / 2.0 / tests as f64, freedom) * error;
    let difference = mean(&some) - mean(&others);
    (difference.abs() > margin).then(|| difference.exp())
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// There must be a value.
pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Estimates from 20,000 experiments whose runs scatter by 5%, on a machine that drifts by far more.
    fn experiments(pairs: usize, truth: f64) -> Vec<Estimate> {
        let mut random = fastrand::Rng::with_seed(pairs as u64);
        let mut noise = |spread: f64| distrs::Normal::ppf(random.f64().max(1e-12), 0.0, spread).exp();
        let mut pair = || {
            let drift = noise(0.5);
            (drift * noise(0.05), truth * drift * noise(0.05))
        };
        (0..20_000).map(|_| Estimate::of((0..pairs).map(|_| pair())).unwrap()).collect()
    }

    fn share(estimates: &[Estimate], holds: impl Fn(&Estimate) -> bool) -> f64 {
        estimates.iter().filter(|estimate| holds(estimate)).count() as f64 / estimates.len() as f64
    }

    #[test]
    fn the_interval_is_the_textbook_s() {
        // The logarithms 0.1 to 0.5 have a mean of 0.3 and a standard error of 0.070711; t is 2.776445.
        let found = Estimate::of((1..=5).map(|n| (f64::from(n), f64::from(n) * (f64::from(n) / 10.0).exp())))
            .unwrap();
        for (found, log) in [(found.ratio, 0.3), (found.low, 0.103_676), (found.high, 0.496_324)] {
            assert!((found.ln() - log).abs() < 1e-5, "{found}");
        }
        assert_eq!(found.verdict, Verdict::Higher);
    }

    #[test]
    fn swapping_the_arms_inverts_the_answer() {
        let pairs = [(1.0, 2.0), (3.0, 5.0), (2.0, 4.5)];
        let (forth, back) = (Estimate::of(pairs).unwrap(), Estimate::of(pairs.map(|(a, b)| (b, a))).unwrap());
        assert!(
            (forth.low * back.high - 1.0).abs() < 1e-12 && (forth.ratio * back.ratio - 1.0).abs() < 1e-12
        );
        assert_eq!(back.verdict, Verdict::Lower);
    }

    #[test]
    fn equal_arms_raise_a_false_alarm_in_one_experiment_of_twenty() {
        for pairs in [2, 3, 6, 30] {
            let alarms = share(&experiments(pairs, 1.0), |found| found.verdict != Verdict::Inconclusive);
            assert!((0.044..0.056).contains(&alarms), "{alarms} with {pairs} pairs");
        }
    }

    #[test]
    fn a_real_gap_is_found_through_the_drift_and_lies_in_the_interval() {
        let estimates = experiments(6, 1.2);
        assert!(share(&estimates, |found| found.verdict == Verdict::Higher) > 0.99);
        let covered = share(&estimates, |found| (found.low..found.high).contains(&1.2));
        assert!((0.944..0.956).contains(&covered), "{covered}");
    }

    #[test]
    fn too_little_or_a_zero_gives_no_estimate_and_no_spread_gives_no_alarm() {
        assert!(Estimate::of([(1.0, 2.0)]).is_none() && Estimate::of([(1.0, 0.0), (1.0, 1.0)]).is_none());
        assert_eq!(Estimate::of([(3.0, 3.0); 4]).unwrap().verdict, Verdict::Inconclusive);
        assert_eq!((median(&[9.0, 1.0, 2.0]), median(&[9.0, 1.0, 2.0, 4.0])), (2.0, 3.0));
    }
}
