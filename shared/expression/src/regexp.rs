//! The subset of PostgreSQL's regular expressions that can be matched in linear time.

use std::str::{Chars, FromStr};

use chunkline_core::error::{Error, Result};
use regex_automata::meta::{Config, Regex};
use regex_automata::util::captures::Captures;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input, MatchKind};

use crate::text::append_checked;

/// Each character class: its name, its escape letter, and its members in `regex_automata` syntax.
const CHARACTER_CLASSES: &[(&str, Option<char>, &str)] = &[
    ("digit", Some('d'), "0-9"),
    ("space", Some('s'), r"\s"),
    ("word", Some('w'), r"\p{Alphabetic}0-9_"),
    ("alpha", None, r"\p{Alphabetic}"),
    ("alnum", None, r"\p{Alphabetic}0-9"),
    ("xdigit", None, "0-9A-Fa-f"),
];

#[derive(Clone)]
pub struct Regexp {
    case_sensitive: Matcher,
    case_insensitive: Matcher,
}

/// Among alternatives, `regex_automata` matches the first and PostgreSQL the longest. So `leftmost` finds where a match
/// starts, and `longest` finds where it ends.
#[derive(Clone)]
struct Matcher {
    leftmost: Regex,
    longest: Regex,
}

#[derive(Clone, Copy, Default)]
pub struct Flags {
    global: bool,
    case_insensitive: bool,
}

impl FromStr for Flags {
    type Err = Error;

    fn from_str(flags: &str) -> Result<Self> {
        match flags.chars().find(|flag| !matches!(flag, 'g' | 'i')) {
            Some(flag) => {
                Err(Error::item(format!("the flag `{flag}` is not supported; use g or i")))
            }
            None => Ok(Self { global: flags.contains('g'), case_insensitive: flags.contains('i') }),
        }
    }
}

impl FromStr for Regexp {
    type Err = Error;

    fn from_str(pattern: &str) -> Result<Self> {
        let translated = translate_pattern(pattern)?;
        let build_regex = |case_insensitive, kind| {
            Regex::builder()
                .syntax(
                    syntax::Config::new()
                        .dot_matches_new_line(true)
                        .case_insensitive(case_insensitive),
                )
                .configure(Config::new().match_kind(kind))
                .build(&translated)
                .map_err(|error| {
                    // A syntax error quotes the translated pattern, and ends with its cause.
                    let cause = error
                        .syntax_error()
                        .map_or("too large".into(), |syntax_error| syntax_error.to_string());
                    let cause = cause.rsplit("error: ").next().unwrap_or_default();
                    Error::item(format!("the regular expression {pattern:?} is invalid: {cause}"))
                })
        };
        let build_matcher = |case_insensitive| -> Result<Matcher> {
            let leftmost = build_regex(case_insensitive, MatchKind::LeftmostFirst)?;
            Ok(Matcher { leftmost, longest: build_regex(case_insensitive, MatchKind::All)? })
        };
        Ok(Self { case_sensitive: build_matcher(false)?, case_insensitive: build_matcher(true)? })
    }
}

impl Regexp {
    fn matcher(&self, case_insensitive: bool) -> &Matcher {
        if case_insensitive { &self.case_insensitive } else { &self.case_sensitive }
    }

    pub fn is_match(&self, text: &str, case_insensitive: bool) -> bool {
        self.matcher(case_insensitive).leftmost.is_match(text)
    }

    pub fn replace(&self, text: &str, template: &str, flags: Flags) -> Result<String> {
        let Matcher { leftmost, longest } = self.matcher(flags.case_insensitive);
        let mut groups = longest.create_captures();
        let (mut replaced, mut copied_length, mut search_start) = (String::new(), 0, 0);
        while search_start <= text.len()
            && let Some(regex_match) = leftmost.find(Input::new(text).range(search_start..))
        {
            let rest = Input::new(text).range(regex_match.start()..).anchored(Anchored::Yes);
            longest.search_captures(&rest, &mut groups);
            let regex_match = groups.get_match().unwrap_or(regex_match);
            append_checked(&mut replaced, &text[copied_length..regex_match.start()])?;
            expand_replacement(template, text, &groups, &mut replaced)?;
            copied_length = regex_match.end();
            if !flags.global {
                break;
            }
            search_start = regex_match.end() + usize::from(regex_match.is_empty());
        }
        append_checked(&mut replaced, &text[copied_length..])?;
        Ok(replaced)
    }
}

/// Appends `template` to `out`, replacing `\1` to `\9` with capture groups and `\&` with the whole match.
fn expand_replacement(
    mut template: &str,
    text: &str,
    groups: &Captures,
    out: &mut String,
) -> Result<()> {
    let get_group_text =
        |number: u8| groups.get_group(number.into()).map_or("", |span| &text[span.range()]);
    while let Some((literal_text, rest)) = template.split_once('\\') {
        let (expansion, consumed_length) = match rest.bytes().next() {
            Some(digit @ b'1'..=b'9') => (get_group_text(digit - b'0'), 1),
            Some(b'&') => (get_group_text(0), 1),
            next => ("\\", usize::from(next == Some(b'\\'))),
        };
        append_checked(out, literal_text)?;
        append_checked(out, expansion)?;
        template = &rest[consumed_length..];
    }
    append_checked(out, template)
}

/// Translates `pattern` to `regex_automata` syntax, and rejects constructs whose semantics differ from PostgreSQL's.
fn translate_pattern(pattern: &str) -> Result<String> {
    let (mut out, mut characters) = (String::new(), pattern.chars());
    while let Some(character) = characters.next() {
        let rest = characters.as_str();
        match character {
            '\\' => out += &translate_escape(&mut characters)?,
            '[' => out += &translate_bracket(&mut characters)?,
            '(' if let Some(rest) = rest.strip_prefix("?:") => {
                out += "(?:";
                characters = rest.chars();
            }
            '(' if rest.starts_with('?') => return Err(unsupported_error("(?", "")),
            '*' | '+' | '?' | '}' if rest.starts_with('?') => {
                return Err(unsupported_error(
                    &format!("{character}?"),
                    "; exclude the end, as in `[^>]*`",
                ));
            }
            '*' | '+' | '?' if rest.starts_with(['*', '+']) => {
                return Err(unsupported_error(&format!("{character}{}", &rest[..1]), ""));
            }
            '{' if !rest.starts_with(|next: char| next.is_ascii_digit()) => out += r"\{",
            _ => out.push(character),
        }
    }
    Ok(out)
}

/// Translates the escape sequence that follows a backslash.
fn translate_escape(characters: &mut Chars<'_>) -> Result<String> {
    let character = characters.next().ok_or_else(|| unsupported_error("\\", " at its end"))?;
    match CHARACTER_CLASSES.iter().find(|class| class.1 == Some(character.to_ascii_lowercase())) {
        Some((.., members)) if character.is_lowercase() => Ok(format!("[{members}]")),
        Some((.., members)) => Ok(format!("[^{members}]")),
        None if "nrtfv".contains(character) => Ok(format!("\\{character}")),
        None if character.is_alphanumeric() => {
            Err(unsupported_error(&format!("\\{character}"), ""))
        }
        None => Ok(escape_literal(character)),
    }
}

/// Translates the bracket expression that follows a `[`. Literals are escaped, because `regex_automata`, unlike
/// PostgreSQL, would parse `&&` and `~~` as set operators.
fn translate_bracket(characters: &mut Chars<'_>) -> Result<String> {
    let mut out = String::from("[");
    while let Some(character) = characters.next() {
        let (rest, is_first) = (characters.as_str(), out == "[" || out == "[^");
        match character {
            '^' if out == "[" => out.push('^'),
            ']' if !is_first => return Ok(out + "]"),
            '-' if !(is_first || out.ends_with('-') || rest.starts_with(']')) => out.push('-'),
            '\\' => out += &translate_escape(characters)?,
            '[' if rest.starts_with([':', '.', '=']) => {
                let (name, rest) = rest.split_once(']').unwrap_or((rest, ""));
                let class = CHARACTER_CLASSES.iter().find(|class| name == format!(":{}:", class.0));
                out += class.ok_or_else(|| unsupported_error(&format!("[{name}]"), ""))?.2;
                *characters = rest.chars();
            }
            _ => out += &escape_literal(character),
        }
    }
    Ok(out)
}

fn escape_literal(character: char) -> String {
    character.escape_unicode().to_string()
}

fn unsupported_error(construct: &str, hint: &str) -> Error {
    Error::item(format!("`{construct}` is not supported in a regular expression{hint}"))
}
