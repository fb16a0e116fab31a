//! Number formats that mark blank cells in an exported sheet, so that an import can restore their values. They display
//! like `General`.

/// Marks a cell whose text is empty or only whitespace.
pub const BLANK_TEXT_FORMAT: &str = r"General;\-General;General;@";
/// Marks the first cell of a row in which every value is null.
pub const NULL_ROW_FORMAT: &str = r"General;\-General;General";
