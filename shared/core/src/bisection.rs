//! The work list of a bisection search: the caller tests each batch and splits those that contain a match.

/// Yields batches depth-first, so that their results are in the order of the elements.
pub struct Bisection<'a, T> {
    /// A stack: the next batch is the last one.
    pending_batches: Vec<&'a [T]>,
}

impl<'a, T> Bisection<'a, T> {
    /// Starts with `elements` in batches of at most `max_batch_size`, which must be positive.
    pub fn new(elements: &'a [T], max_batch_size: usize) -> Self {
        Self { pending_batches: elements.chunks(max_batch_size).rev().collect() }
    }

    /// Returns the next batch, which is never empty.
    pub fn pop_batch(&mut self) -> Option<&'a [T]> {
        self.pending_batches.pop()
    }

    /// Makes the halves of `batch` the next two batches. Returns `false` if it is too short to split.
    pub fn split_batch(&mut self, batch: &'a [T]) -> bool {
        let (first, second) = batch.split_at(batch.len() / 2);
        if first.is_empty() {
            return false;
        }
        self.pending_batches.extend([second, first]);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_are_isolated_depth_first() {
        let mut bisection = Bisection::new(b"aXbcdeY", 5);
        let (mut batches, mut matches) = (Vec::new(), Vec::new());
        while let Some(batch) = bisection.pop_batch() {
            batches.push(str::from_utf8(batch).unwrap());
            if batch.iter().any(u8::is_ascii_uppercase) && !bisection.split_batch(batch) {
                matches.push(batch[0]);
            }
        }
        assert_eq!(batches, ["aXbcd", "aX", "a", "X", "bcd", "eY", "e", "Y"]);
        assert_eq!(matches, b"XY");
    }
}
