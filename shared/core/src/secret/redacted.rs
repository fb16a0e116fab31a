//! Reversible redaction of secrets.

use std::collections::BTreeMap;

use memchr::memmem;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::{MIN_MASKED_LENGTH, list_encodings};

/// Bytes in which each secret is replaced by a reference to its name. They are safe to store, and a process that has
/// the same secrets can restore the original bytes.
#[derive(Debug, Serialize, Deserialize)]
pub struct RedactedBytes(Vec<RedactedSegment>);

#[derive(Debug, Serialize, Deserialize)]
enum RedactedSegment {
    Plain(#[serde(with = "serde_bytes")] Vec<u8>),
    Secret(SecretReference),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct SecretReference {
    name: String,
    #[serde(rename = "spelling")]
    encoding_index: usize,
}

struct SecretRegistry {
    /// Maps each encoding of every secret value read so far to its reference. Old values are kept, because a run that
    /// began before a rotation still sends them.
    references: BTreeMap<String, SecretReference>,
    /// The encodings of the latest value of each secret, by name.
    latest_encodings: BTreeMap<String, Vec<String>>,
}

static SECRET_REGISTRY: RwLock<SecretRegistry> =
    RwLock::new(SecretRegistry { references: BTreeMap::new(), latest_encodings: BTreeMap::new() });

pub(super) fn register_secret(name: &str, value: &str) {
    let encodings = list_encodings(value);
    let mut registry = SECRET_REGISTRY.write();
    // Iterate in reverse, so that the lowest index is stored when several encodings have the same text.
    for (encoding_index, text) in encodings.iter().enumerate().rev() {
        if text.len() >= MIN_MASKED_LENGTH {
            registry
                .references
                .insert(text.clone(), SecretReference { name: name.to_owned(), encoding_index });
        }
    }
    registry.latest_encodings.insert(name.to_owned(), encodings);
}

/// Returns every known encoding of the secrets that occur in `parts`.
pub(super) fn find_encodings(parts: &[&[u8]]) -> Vec<String> {
    let registry = SECRET_REGISTRY.read();
    let occurs_in_parts =
        |text: &str| parts.iter().any(|part| memmem::find(part, text.as_bytes()).is_some());
    let matching_references = registry.references.iter().filter(|(text, _)| occurs_in_parts(text));
    let names: Vec<&String> = matching_references.map(|(_, reference)| &reference.name).collect();
    let encodings =
        registry.references.iter().filter(|(_, reference)| names.contains(&&reference.name));
    encodings.map(|(text, _)| text.clone()).collect()
}

impl RedactedBytes {
    pub fn new(bytes: &[u8]) -> Self {
        let registry = SECRET_REGISTRY.read();
        // Of two matches at the same offset the longer must come first. Iterating the map in reverse yields each string
        // before its prefixes, and the stable sort below preserves that order.
        let matches = registry.references.iter().rev().flat_map(|(text, reference)| {
            memmem::find_iter(bytes, text).map(move |start| (start..start + text.len(), reference))
        });
        let mut matches: Vec<_> = matches.collect();
        matches.sort_by_key(|(range, _)| range.start);

        let (mut segments, mut copied_length) = (Vec::new(), 0);
        for (range, reference) in matches {
            if let Some(plain_bytes) = bytes.get(copied_length..range.start) {
                segments.extend([
                    RedactedSegment::Plain(plain_bytes.to_vec()),
                    RedactedSegment::Secret(reference.clone()),
                ]);
                copied_length = range.end;
            }
        }
        segments.push(RedactedSegment::Plain(bytes[copied_length..].to_vec()));
        Self(segments)
    }

    /// Returns the original bytes, or `None` if this process has not read one of the referenced secrets.
    pub fn restore(&self) -> Option<Vec<u8>> {
        let registry = SECRET_REGISTRY.read();
        let segments = self.0.iter().map(|segment| match segment {
            RedactedSegment::Plain(bytes) => Some(&bytes[..]),
            RedactedSegment::Secret(SecretReference { name, encoding_index }) => {
                Some(registry.latest_encodings.get(name)?.get(*encoding_index)?.as_bytes())
            }
        });
        Some(segments.collect::<Option<Vec<_>>>()?.concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_is_redacted_and_restored() {
        register_secret("short", "w+7/");
        register_secret("long", "w+7/held==");
        let text =
            br"w+7/held==w+7/ w%2B7%2Fheld%3D%3D w+7\/held== w+7/held\u003d\u003d w\u002B7/held==";
        let bytes = [text, &b"\xff"[..], text].concat();
        let serialized_bytes = rmp_serde::to_vec(&RedactedBytes::new(&bytes)).unwrap();
        let stored_text = String::from_utf8_lossy(&serialized_bytes);
        assert!(!stored_text.contains("held") && !stored_text.contains("w+7"), "{stored_text}");
        assert_eq!(
            rmp_serde::from_slice::<RedactedBytes>(&serialized_bytes).unwrap().restore(),
            Some(bytes)
        );
    }

    #[test]
    fn a_secret_with_xml_escapes_is_removed() {
        register_secret("xml", "k&y<'xml'>");
        let serialized_bytes = rmp_serde::to_vec(&RedactedBytes::new(
            b"k&amp;y&lt;'xml'&gt; k&amp;y&lt;&apos;xml&apos;&gt;",
        ))
        .unwrap();
        assert!(!String::from_utf8_lossy(&serialized_bytes).contains("amp"));
    }

    #[test]
    fn restore_returns_none_for_an_unknown_secret() {
        let reference = SecretReference { name: "elsewhere".to_owned(), encoding_index: 0 };
        assert_eq!(RedactedBytes(vec![RedactedSegment::Secret(reference)]).restore(), None);
    }
}
