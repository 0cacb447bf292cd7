//! Whether a drive's throughput has settled.

use serde::Serialize;

use super::profile::SteadyState;

/// One load's figure in each round.
#[derive(Clone, Default, Serialize)]
pub struct Track {
    pub workload: String,
    pub ops_per_s: Vec<f64>,
    /// Why the host was the limit, if it was in any round of the last window.
    pub host_bound: Option<String>,
}

/// Over a window, each in percent of its mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub range: f64,
    /// How far the fitted line moves from the first round to the last.
    pub slope: f64,
}

impl Track {
    /// `None` until there are enough rounds.
    pub fn spread(&self, window: usize) -> Option<Spread> {
        let last = &self.ops_per_s[self.ops_per_s.len().checked_sub(window)?..];
        let (mean, middle) = (last.iter().sum::<f64>() / window as f64, (window - 1) as f64 / 2.0);
        let offsets = (0..window).map(|round| round as f64 - middle);
        let slope =
            offsets.clone().zip(last).map(|(x, y)| x * y).sum::<f64>() / offsets.map(|x| x * x).sum::<f64>();
        let range =
            last.iter().copied().fold(f64::MIN, f64::max) - last.iter().copied().fold(f64::MAX, f64::min);
        let percent = |amount: f64| if mean > 0.0 { 100.0 * amount / mean } else { 100.0 };
        Some(Spread { range: percent(range), slope: percent(slope.abs() * 2.0 * middle) })
    }

    pub fn is_steady(&self, rule: &SteadyState) -> bool {
        self.spread(rule.window).is_some_and(|spread| {
            spread.range <= rule.max_range_percent && spread.slope <= rule.max_slope_percent
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_track_is_steady_only_if_both_its_range_and_its_slope_are_small() {
        let track = |figures: &[f64]| Track { ops_per_s: figures.to_vec(), ..Track::default() };
        let sinking = track(&[106.0, 103.0, 100.0, 97.0, 94.0]);
        assert_eq!(sinking.spread(5), Some(Spread { range: 12.0, slope: 12.0 }));
        let others = [
            &[300.0, 110.0, 90.0, 100.0, 90.0, 110.0][..],
            &[111.0, 89.0, 100.0, 89.0, 111.0],
            &[100.0; 4],
            &[0.0; 5],
        ];
        assert!(!sinking.is_steady(&SteadyState::default()));
        assert_eq!(
            others.map(|figures| track(figures).is_steady(&SteadyState::default())),
            [true, false, false, false]
        );
    }
}
