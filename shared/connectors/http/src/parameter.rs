//! A parameter that is set after a request is built: a page cursor, or the start version of an incremental listing.

use chunkline_api_client::Request;
use chunkline_api_client::encoding::percent_encode;
use chunkline_core::error::{Error, Result};
use itertools::Itertools;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value as Tree;

use crate::options::Options;

/// Where a parameter is sent.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Location {
    #[default]
    Query,
    /// In `form`, or in `body`, where dots in the name separate nested members.
    Body,
}

pub enum Parameter {
    Query(String),
    Form(String),
    Json(String),
}

impl Parameter {
    pub fn new(name: &str, location: Location, options: &Options) -> Result<Self, &'static str> {
        match location {
            Location::Query => Ok(Self::Query(percent_encode(name))),
            Location::Body if options.form.is_some() => Ok(Self::Form(percent_encode(name))),
            Location::Body if options.body.is_some() => Ok(Self::Json(name.to_owned())),
            Location::Body => Err("location = \"body\" needs a `body` or a `form`"),
        }
    }

    /// Sets the parameter to `value`, replacing any value that the job gives it.
    pub fn set_value(&self, request: &mut Request, value: Tree) -> Result<()> {
        let body = request.body.as_deref().unwrap_or_default();
        match self {
            Self::Query(name) => {
                let query = replace_pair(request.url.query().unwrap_or_default(), name, &value);
                request.url.set_query(Some(&query));
            }
            Self::Form(name) => request.body = Some(replace_pair(body, name, &value)),
            Self::Json(name) => {
                let mut tree: Tree = serde_json::from_str(body).map_err(Error::fatal)?;
                let member = name.split('.').try_fold(&mut tree, |parent, name| {
                    (parent.is_object() || parent.is_null()).then(move || &mut parent[name])
                });
                *member.ok_or_else(|| {
                    Error::fatal(format!("`{name}` is not a member of a table in `body`"))
                })? = value;
                request.body = Some(tree.to_string());
            }
        }
        Ok(())
    }
}

fn replace_pair(pairs: &str, encoded_name: &str, value: &Tree) -> String {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let new_pair = format!("{encoded_name}={}", percent_encode(&text));
    split_pairs(pairs)
        .filter(|pair| get_pair_name(pair) != encoded_name)
        .chain([&*new_pair])
        .join("&")
}

pub fn split_pairs(pairs: &str) -> impl Iterator<Item = &str> {
    pairs.split('&').filter(|pair| !pair.is_empty())
}

pub fn get_pair_name(pair: &str) -> &str {
    pair.split_once('=').map_or(pair, |(name, _)| name)
}
