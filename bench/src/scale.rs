//! The factor that `--scale` applies to each input size.

#[derive(Clone, Copy)]
pub struct Scale(pub f64);

impl Scale {
    pub fn apply_to(self, size: u64) -> u64 {
        (size as f64 * self.0).ceil() as u64
    }
}
