//! The order of the arms in each round: a Williams design, so that what one run leaves behind, such as
//! unfragmented memory or a warm cache, helps every arm equally often.
//!
//! Every other round is the one before it backwards, which cancels a steady drift. The first arm of a round
//! always follows a run of its own, so each arm follows each arm, itself included.

const FEWEST_ROUNDS: usize = 6;

/// The arms' places. The first round takes them as they are listed.
pub fn of_round(arms: usize, round: usize) -> Vec<usize> {
    // 0, 1, n-1, 2, n-2 and so on, where each step has another length.
    let zigzag = |turn: usize| if turn % 2 == 1 { turn.div_ceil(2) } else { (arms - turn / 2) % arms };
    let turn_of = |symbol: usize| (0..arms).find(|&turn| zigzag(turn) == symbol).expect("it takes each once");
    let shift = round % cycle(arms) / 2;
    let mut places: Vec<_> = (0..arms).map(|turn| turn_of((zigzag(turn) + shift) % arms)).collect();
    if round % 2 == 1 {
        places.reverse();
    }
    places
}

/// After this many rounds, each arm has followed each equally often.
pub fn cycle(arms: usize) -> usize {
    if arms.is_multiple_of(2) { arms.max(2) } else { 2 * arms }
}

/// Each arm follows each at least twice, so that a carry-over can be told from one odd run.
pub fn default_rounds(arms: usize) -> usize {
    FEWEST_ROUNDS.max(2 * arms)
}

/// The arm that runs unmeasured before a round, if the round before has ended with another.
///
/// The first round needs none, since the first arm has just stored the working set.
pub fn lead_in(arms: usize, round: usize) -> Option<usize> {
    let first = *of_round(arms, round).first()?;
    (of_round(arms, round.checked_sub(1)?).last() != Some(&first)).then_some(first)
}

/// The arm that runs just before the one at `place`.
pub fn before(arms: usize, round: usize, place: usize) -> usize {
    of_round(arms, round).windows(2).find(|pair| pair[1] == place).map_or(place, |pair| pair[0])
}

/// With the lead-ins.
pub fn runs(arms: usize, rounds: usize) -> usize {
    arms * rounds + (0..rounds).filter_map(|round| lead_in(arms, round)).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_arm_follows_each_arm_and_takes_each_turn_equally_often() {
        for arms in (1..=16).chain([63, 64]) {
            let rounds = default_rounds(arms);
            let (mut follows, mut turns, mut last) = (vec![0; arms * arms], vec![0; arms * arms], 0);
            for round in 0..rounds {
                last = lead_in(arms, round).unwrap_or(last);
                for (turn, place) in of_round(arms, round).into_iter().enumerate() {
                    assert!(arms > 16 || before(arms, round, place) == last);
                    follows[place * arms + std::mem::replace(&mut last, place)] += 1;
                    turns[place * arms + turn] += 1;
                }
            }
            let even = vec![rounds / arms; arms * arms];
            assert!(follows == even && turns == even && even[0] >= 2, "{arms} arms");
            assert!(rounds.is_multiple_of(cycle(arms)) && of_round(arms, 0).is_sorted());
        }
    }

    #[test]
    fn two_arms_need_no_lead_in_and_more_need_one_for_every_other_round() {
        assert_eq!([runs(2, 6), runs(4, 8), runs(0, 6)], [12, 35, 0]);
    }
}
