//! Secrets that are replaced while the process runs, such as access tokens.

use std::sync::Arc;

use super::{REDACTED_VALUES, list_redacted_values, register_for_redaction};

/// A sensitive value that is redacted only until its last clone is dropped, so that rotation does not grow the set of
/// redacted values.
#[derive(Clone)]
pub struct TransientSecret(Arc<Registration>);

struct Registration(String);

impl TransientSecret {
    pub fn new(value: String) -> Self {
        register_for_redaction(&value);
        Self(Arc::new(Registration(value)))
    }

    pub fn expose(&self) -> &str {
        &self.0.0
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let texts = list_redacted_values(&self.0);
        let mut reference_counts = REDACTED_VALUES.write();
        for text in texts {
            match reference_counts.get_mut(&text) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = reference_counts.remove(&text),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Secret, redact};
    use super::*;

    #[test]
    fn a_transient_secret_is_redacted_until_its_last_holder_drops_it() {
        let [first, second] = [(); 2].map(|()| TransientSecret::new("tr4+nsient/zq".to_owned()));
        drop(first);
        assert_eq!(redact("tr4%2Bnsient%2Fzq"), "[secret]");
        drop(second);
        assert!(!REDACTED_VALUES.read().keys().any(|text| text.contains("nsient")));
    }

    #[test]
    fn dropping_a_transient_secret_keeps_an_equal_permanent_one() {
        Secret::new("zq7-permanent");
        drop(TransientSecret::new("zq7-permanent".to_owned()));
        assert_eq!(redact("zq7-permanent"), "[secret]");
    }
}
