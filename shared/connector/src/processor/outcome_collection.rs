//! Combines the results of a chunk's concurrent calls.

use chunkline_core::error::{Class, Error, Result};
use itertools::Itertools;

use super::Outcome;

/// Converts `results` to a chunk's outcomes, or returns the most severe run-level error. Call it after all of the
/// chunk's calls have finished: returning earlier would discard responses that were already billed.
pub fn collect_outcomes(
    results: impl IntoIterator<Item = Result<Outcome>>,
) -> Result<Vec<Outcome>> {
    let (outcomes, errors): (Vec<Outcome>, Vec<Error>) = results
        .into_iter()
        .map(|result| match result {
            Err(error) if error.class() == Class::Item => Ok(Outcome::Reject(error.to_string())),
            result => result,
        })
        .partition_result();
    // `Class::Stopped` ranks last, so that the error that cancelled the other calls is the one reported.
    let run_error = errors.into_iter().min_by_key(|error| match error.class() {
        Class::Fatal => 0,
        Class::Exhausted => 1,
        Class::Transient | Class::Item => 2,
        Class::Stopped => 3,
    });
    run_error.map_or_else(|| Ok(Outcome::within_limit(outcomes.into_iter())), Err)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_error_rejects_only_its_row() {
        let outcomes =
            collect_outcomes([Ok(Outcome::Skip), Err(Error::item("gone")), Ok(Outcome::Skip)]);
        assert_eq!(
            outcomes,
            Ok(vec![Outcome::Skip, Outcome::Reject("gone".into()), Outcome::Skip])
        );
    }

    #[test]
    fn the_error_that_cancelled_the_other_calls_is_reported() {
        let results = [Err(Error::stopped()), Ok(Outcome::Skip), Err(Error::fatal("wrong key"))];
        assert_eq!(collect_outcomes(results), Err(Error::fatal("wrong key")));
    }
}
