//! A snapshot of the secrets that an API's `auth` and `tls` reference.

use std::collections::BTreeMap;

use chunkline_core::secret::TransientSecret;
use chunkline_job::{Template, TemplateSegment};

pub struct SecretValues(BTreeMap<String, TransientSecret>);

impl SecretValues {
    /// `values` has an entry for each of [`chunkline_job::Api::list_secret_names`].
    pub fn new(values: BTreeMap<String, String>) -> Self {
        Self(values.into_iter().map(|(name, value)| (name, TransientSecret::new(value))).collect())
    }

    pub fn is_equal_to(&self, values: &BTreeMap<String, String>) -> bool {
        self.0.values().map(TransientSecret::expose).eq(values.values())
    }

    pub fn render_template(&self, template: &Template) -> String {
        let texts = template.0.iter().map(|segment| match segment {
            TemplateSegment::Text(text) => text.as_str(),
            TemplateSegment::Secret(name) => self.0[name].expose(),
            TemplateSegment::Item(_) => unreachable!("the job rejects item fields in `auth`"),
        });
        texts.collect()
    }

    pub fn render_table(&self, table: &BTreeMap<String, Template>) -> BTreeMap<String, String> {
        table.iter().map(|(name, value)| (name.clone(), self.render_template(value))).collect()
    }

    /// Returns the secrets that `template` references.
    pub fn list_referenced_secrets(&self, template: &Template) -> Vec<TransientSecret> {
        let secrets = template.0.iter().filter_map(|segment| match segment {
            TemplateSegment::Secret(name) => Some(self.0[name].clone()),
            _ => None,
        });
        secrets.collect()
    }
}
