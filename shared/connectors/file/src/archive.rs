//! Decompression with a size limit, which guards against decompression bombs.

use std::fs::File;
use std::io::{self, Read, Seek};

use flate2::read::MultiGzDecoder;

/// Tables compress about 10:1, and very sparse tables at several hundred to one. Deflate's maximum is about 1,000:1.
const MAX_COMPRESSION_RATIO: u64 = 400;
/// Output up to this size is fast to read, so it is allowed at any compression ratio.
const BASE_LIMIT_MIB: u64 = 32;

pub(crate) fn check_decompressed_size(
    compressed_bytes: u64,
    decompressed_bytes: u64,
) -> io::Result<()> {
    if decompressed_bytes <= (BASE_LIMIT_MIB << 20) + compressed_bytes * MAX_COMPRESSION_RATIO {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "the decompressed size exceeds the limit of {BASE_LIMIT_MIB} MiB plus {MAX_COMPRESSION_RATIO} times its size; \
         if the file is valid, decompress it or save it as CSV first"
    )))
}

pub(crate) struct LimitedGzipReader {
    decoder: MultiGzDecoder<File>,
    decompressed_bytes: u64,
}

impl LimitedGzipReader {
    pub fn new(file: File) -> Self {
        Self { decoder: MultiGzDecoder::new(file), decompressed_bytes: 0 }
    }
}

impl Read for LimitedGzipReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.decoder.read(buffer).map_err(|error| {
            io::Error::other(format!("the file is truncated, corrupt or not gzip ({error})"))
        })?;
        self.decompressed_bytes += byte_count as u64;
        check_decompressed_size(
            self.decoder.get_mut().stream_position()?,
            self.decompressed_bytes,
        )?;
        Ok(byte_count)
    }
}
