//! Float arithmetic as in PostgreSQL: overflow and underflow are errors, not an infinity or a zero.

use chunkline_core::error::{Error, Result};

use crate::decimal::{check_divisor, no_real_result_error};

pub fn add(a: f64, b: f64) -> Result<f64> {
    check_range(a + b, [a, b], true)
}

pub fn multiply(a: f64, b: f64) -> Result<f64> {
    check_range(a * b, [a, b], a == 0.0 || b == 0.0)
}

pub fn divide(a: f64, b: f64) -> Result<f64> {
    if a.is_nan() { Ok(a) } else { check_range(a / check_divisor(b)?, [a, b], a == 0.0) }
}

pub fn sqrt(a: f64) -> Result<f64> {
    if a < 0.0 { Err(no_real_result_error()) } else { Ok(a.sqrt()) }
}

pub fn power(base: f64, exponent: f64) -> Result<f64> {
    if exponent < 0.0 {
        check_divisor(base)?;
    }
    if base < 0.0 && exponent.floor() < exponent {
        return Err(no_real_result_error());
    }
    check_range(base.powf(exponent), [base, exponent], base == 0.0)
}

fn check_range(result: f64, operands: [f64; 2], may_be_zero: bool) -> Result<f64> {
    let is_out_of_range = result.is_infinite() || (result == 0.0 && !may_be_zero);
    if is_out_of_range && operands.iter().all(|operand| operand.is_finite()) {
        return Err(Error::item("the result is too large or too small for a float"));
    }
    Ok(result)
}
