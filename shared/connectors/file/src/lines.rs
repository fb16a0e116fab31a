//! Decodes a file line by line, with LF, CRLF or CR line endings.

use std::io::{BufRead, BufReader, Read};

use chunkline_core::error::Result;
use encoding_rs::{Decoder, DecoderResult};

use crate::input::Input;

/// Large enough to amortize system calls, and small enough to fit in the CPU cache.
const BUFFER_BYTES: usize = 64 << 10;

pub(crate) struct LineReader {
    pub input: Input,
    /// The number of lines read.
    pub line_count: i64,
    /// The line ending of the last line read. The end of the file counts as LF.
    pub line_ending: &'static str,
    /// Whether the file starts with UTF-8's byte-order mark.
    pub has_utf8_bom: bool,
    byte_reader: BufReader<Box<dyn Read + Send>>,
    decoder: Decoder,
    text: String,
    /// The byte offset of the unread part of `text`.
    offset: usize,
    decode_state: DecodeState,
}

enum DecodeState {
    More,
    InvalidBytes,
    End,
}

impl LineReader {
    pub fn new(input: &Input) -> Result<Self> {
        let mut bytes = BufReader::with_capacity(BUFFER_BYTES, input.open()?);
        let first_bytes = bytes.fill_buf().map_err(|error| input.create_read_error(error))?;
        Ok(Self {
            input: input.clone(),
            line_count: 0,
            line_ending: "\n",
            has_utf8_bom: first_bytes.starts_with("\u{feff}".as_bytes()),
            byte_reader: bytes,
            decoder: input.encoding.new_decoder(),
            text: String::with_capacity(BUFFER_BYTES),
            offset: 0,
            decode_state: DecodeState::More,
        })
    }

    /// Appends the next line to `output`, without its line ending. May stop in the middle of the line once `output`
    /// exceeds `max_bytes`. Returns false at the end of the file.
    pub fn append_line(&mut self, output: &mut String, max_bytes: usize) -> Result<bool> {
        if !self.fill_buffer()? {
            return Ok(false);
        }
        let is_carriage_return = loop {
            let rest = &self.text[self.offset..];
            if let Some(end) = memchr::memchr2(b'\n', b'\r', rest.as_bytes()) {
                output.push_str(&rest[..end]);
                self.offset += end + 1;
                break rest.as_bytes()[end] == b'\r';
            }
            output.push_str(rest);
            self.offset = self.text.len();
            if output.len() > max_bytes || !self.fill_buffer()? {
                break false;
            }
        };
        self.line_count += 1;
        self.line_ending = if is_carriage_return { "\r" } else { "\n" };
        if is_carriage_return && self.fill_buffer()? && self.text.as_bytes()[self.offset] == b'\n' {
            (self.offset, self.line_ending) = (self.offset + 1, "\r\n");
        }
        Ok(true)
    }

    /// Refills `text` if needed, and returns whether any text remains. Invalid bytes are reported only after the text
    /// before them has been read, so that the error names their line.
    fn fill_buffer(&mut self) -> Result<bool> {
        while self.offset == self.text.len() {
            match self.decode_state {
                DecodeState::More => self.decode_buffer()?,
                DecodeState::End => return Ok(false),
                DecodeState::InvalidBytes => {
                    let message = format!(
                        "the text is not valid {}; save the file as UTF-8, or name its encoding: \
                         `encoding = \"cp949\"` from Korean Excel, \"windows-1252\" from Western",
                        self.decoder.encoding().name()
                    );
                    return Err(self.input.create_line_error(self.line_count + 1, message));
                }
            }
        }
        Ok(true)
    }

    fn decode_buffer(&mut self) -> Result<()> {
        self.text.clear();
        self.offset = 0;
        let bytes =
            self.byte_reader.fill_buf().map_err(|error| self.input.create_read_error(error))?;
        let is_last = bytes.is_empty();
        let (result, consumed_length) =
            self.decoder.decode_to_string_without_replacement(bytes, &mut self.text, is_last);
        self.byte_reader.consume(consumed_length);
        self.decode_state = match result {
            DecoderResult::Malformed(..) => DecodeState::InvalidBytes,
            DecoderResult::InputEmpty if is_last => DecodeState::End,
            _ => DecodeState::More,
        };
        Ok(())
    }
}
