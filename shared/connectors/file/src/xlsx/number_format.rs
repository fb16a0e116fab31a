//! Distinguishes date formats from number formats that contain letters.

use std::sync::LazyLock;

use calamine::Style;
use regex::Regex;

/// Quoted text, an escaped character, or a colour, condition or locale in brackets.
static LITERAL: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""[^"]*"|[\\_*].|\[[^\]]*\]"#).expect("a valid pattern"));

/// Whether a cell with `style` is a number although calamine reports a date. calamine treats any unquoted date letter
/// as a date format, such as the `G` of `G/표준` (General in Korean), the `S` of `Standard`, or the `g` of `0.0 kg`.
pub(super) fn is_number_format(style: &Style) -> bool {
    let Some(format) = &style.number_format else { return false };
    let code = LITERAL.replace_all(&format.format_code, " ").to_lowercase();
    let code = code.split(';').next().unwrap_or_default().trim();
    // calamine also reports the code `General` for the built-in East Asian date formats.
    if code == "general" || code.contains("yy") {
        return false;
    }
    let has_second_fraction = code.contains("s.0") || code.contains("s,0");
    let has_digit_placeholder =
        code.contains(['#', '?']) || code.contains('0') && !has_second_fraction;
    // Split at every character that is not a lowercase letter, because CJK characters separate tokens, as in `m월 d일`.
    let mut words = code.split(|character: char| !character.is_lowercase());
    let is_date_token = |word: &str| {
        !matches!(word, "" | "g") && word.chars().all(|character| "ymdhsegbatz".contains(character))
    };
    has_digit_placeholder || !words.any(is_date_token)
}
