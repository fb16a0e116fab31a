//! `LIKE` patterns.

use std::str::FromStr;

use chunkline_core::error::{Error, Result};
use itertools::Itertools;

#[derive(Clone)]
pub struct Like(Vec<LikeToken>);

#[derive(Clone, Copy)]
enum LikeToken {
    Literal(char),
    AnyChar,
    AnySequence,
}

impl FromStr for Like {
    type Err = Error;

    fn from_str(pattern: &str) -> Result<Self> {
        let tokens = pattern.chars().batching(|characters| {
            Some(match characters.next()? {
                '%' => Ok(LikeToken::AnySequence),
                '_' => Ok(LikeToken::AnyChar),
                '\\' => characters.next().map(LikeToken::Literal).ok_or_else(|| {
                    Error::item("a LIKE pattern cannot end with its escape character; double it")
                }),
                character => Ok(LikeToken::Literal(character)),
            })
        });
        tokens.try_collect().map(Self)
    }
}

impl Like {
    pub fn matches(&self, text: &str) -> bool {
        let (mut tokens, mut characters) = (self.0.iter(), text.chars());
        // Only the latest `%` needs backtracking, so matching never takes exponential time.
        let mut backtrack_state = None;
        loop {
            let is_match = match tokens.next() {
                Some(LikeToken::AnySequence) if tokens.len() == 0 => return true,
                Some(LikeToken::AnySequence) => {
                    backtrack_state = Some((tokens.clone(), characters.clone()));
                    true
                }
                Some(LikeToken::AnyChar) => characters.next().is_some(),
                Some(LikeToken::Literal(character)) => characters.next() == Some(*character),
                None if characters.as_str().is_empty() => return true,
                None => false,
            };
            if !is_match {
                let Some((remaining_tokens, rest)) = &mut backtrack_state else { return false };
                if rest.next().is_none() {
                    return false;
                }
                (tokens, characters) = (remaining_tokens.clone(), rest.clone());
            }
        }
    }
}

/// Rewrites `pattern` to use the default escape character, a backslash, instead of `escape`.
pub fn normalize_escape(pattern: &str, escape: &str) -> Result<String> {
    let Ok(escape) = escape.chars().at_most_one() else {
        return Err(Error::item("ESCAPE takes one character, or none"));
    };
    let (mut normalized_pattern, mut characters) = (String::new(), pattern.chars());
    while let Some(character) = characters.next() {
        match character {
            _ if Some(character) == escape => {
                normalized_pattern.extend(['\\'].into_iter().chain(characters.next()))
            }
            '\\' => normalized_pattern.push_str(r"\\"),
            _ => normalized_pattern.push(character),
        }
    }
    Ok(normalized_pattern)
}
