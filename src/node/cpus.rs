//! Which CPU each worker gets.

use super::error::Cause;
use crate::config::{ConfigError, ShardConfig};
use crate::host::cpu;

pub(super) fn choose(shard: &ShardConfig, notes: &mut Vec<String>) -> Result<Vec<usize>, Cause> {
    Ok(choose_among(&cpu::allowed().map_err(Cause::Thread)?, shard, notes)?)
}

fn choose_among(
    allowed: &[usize],
    shard: &ShardConfig,
    notes: &mut Vec<String>,
) -> Result<Vec<usize>, ConfigError> {
    let cpus = shard.cpus.clone().unwrap_or_else(|| {
        // CPU 0 takes most of the kernel's own work, so it comes last.
        let mut order = allowed.to_vec();
        order.sort_by_key(|&cpu| cpu == 0);
        order.into_iter().cycle().take(shard.worker_count()).collect()
    });
    if let Some(cpu) = cpus.iter().find(|cpu| !allowed.contains(cpu)) {
        let problem = format!("has CPU {cpu}, which this process may not use; choose from {allowed:?}");
        return Err(ConfigError::setting("cpus", problem));
    }
    if (1..cpus.len()).any(|index| cpus[..index].contains(&cpus[index])) {
        notes.push("some workers share a CPU, which slows them all; use fewer workers".to_owned());
    }
    Ok(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_0_is_the_last_resort_and_sharing_draws_a_note() {
        let mut notes = Vec::new();
        let mut chosen = |workers| {
            choose_among(
                &[0, 2, 5],
                &ShardConfig { workers: Some(workers), ..ShardConfig::default() },
                &mut notes,
            )
            .unwrap()
        };
        assert_eq!([chosen(2), chosen(3), chosen(4)], [&[2, 5][..], &[2, 5, 0], &[2, 5, 0, 2]]);
        assert_eq!(notes.len(), 1);
    }

    #[test]
    fn a_cpu_outside_the_affinity_mask_is_refused() {
        let shard = ShardConfig { cpus: Some(vec![1]), ..ShardConfig::default() };
        let error = choose_among(&[0, 2], &shard, &mut Vec::new()).unwrap_err().to_string();
        assert!(error.contains("CPU 1") && error.contains("[0, 2]"), "{error}");
    }
}
