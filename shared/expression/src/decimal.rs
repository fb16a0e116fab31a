//! Exact arithmetic, with the same result scale as PostgreSQL.

use std::f64::consts::{LN_10, LOG10_E};

use bigdecimal::num_bigint::BigInt;
use bigdecimal::{BigDecimal, One, RoundingMode, Signed, ToPrimitive, Zero};
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{MAX_FRACTION_DIGITS, MAX_INTEGER_DIGITS};

/// PostgreSQL chooses the scale of an inexact result to give roughly this many significant digits or more, matching the
/// precision of a float. The scale is at most `MAX_INEXACT_SCALE`.
const SIGNIFICANT_DIGITS: i64 = 16;
const MAX_INEXACT_SCALE: i64 = 1000;
/// PostgreSQL stores digits in groups of four, which affects the scale of quotients and roots.
const DIGITS_PER_GROUP: i64 = 4;
/// Extra digits of precision in `power`, so that the rounding errors of its factors do not affect the result.
const GUARD_DIGITS: i64 = 30;
/// The maximum `log10` of a power. PostgreSQL applies it to fractional exponents; here it also applies to integer
/// exponents, to bound CPU time.
const MAX_POWER_DIGITS: f64 = 2600.0;

pub fn check_divisor<T: Zero>(number: T) -> Result<T> {
    if number.is_zero() { Err(Error::item("division by zero")) } else { Ok(number) }
}

pub fn no_real_result_error() -> Error {
    Error::item("a negative number has no square root or fractional power")
}

fn overflow_error() -> Error {
    Error::item("the result is too large for a decimal")
}

fn get_scale(number: &BigDecimal) -> i64 {
    number.fractional_digit_count().max(0)
}

/// Returns `number * 10^scale`, truncated to an integer.
fn to_unscaled(number: &BigDecimal, scale: i64) -> BigInt {
    number.with_scale(scale).into_bigint_and_scale().0
}

/// Enforces PostgreSQL's limits: fails on too many integer digits, and rounds excess fraction digits.
pub fn enforce_limits(number: BigDecimal) -> Result<BigDecimal> {
    // `order_of_magnitude` is slow, so first check an upper bound on the digit count: one digit for every 3 bits.
    let (digits, scale) = number.as_bigint_and_scale();
    if digits.bits() as i64 / 3 - scale >= MAX_INTEGER_DIGITS
        && number.order_of_magnitude() >= MAX_INTEGER_DIGITS
    {
        return Err(overflow_error());
    }
    let is_in_range = (0..=MAX_FRACTION_DIGITS).contains(&scale);
    Ok(if is_in_range { number } else { round(&number, scale) })
}

pub fn rescale(number: &BigDecimal, scale: i64, mode: RoundingMode) -> BigDecimal {
    let scale = scale.clamp(-MAX_INTEGER_DIGITS - 1, MAX_FRACTION_DIGITS);
    let rounded = number.with_scale_round(scale, mode);
    if scale < 0 { rounded.with_scale(0) } else { rounded }
}

pub fn round(number: &BigDecimal, scale: i64) -> BigDecimal {
    rescale(number, scale, RoundingMode::HalfUp)
}

/// Applies `operation` to the unscaled values of `a` and `b`, aligned to the larger of their scales.
pub fn apply_aligned(
    a: &BigDecimal,
    b: &BigDecimal,
    operation: fn(BigInt, BigInt) -> BigInt,
) -> Result<BigDecimal> {
    let scale = get_scale(a).max(get_scale(b));
    enforce_limits(BigDecimal::new(operation(to_unscaled(a, scale), to_unscaled(b, scale)), scale))
}

pub fn remainder(a: &BigDecimal, b: &BigDecimal) -> Result<BigDecimal> {
    apply_aligned(a, &check_divisor(b.clone())?, |a, b| a % b)
}

pub fn multiply(a: &BigDecimal, b: &BigDecimal) -> Result<BigDecimal> {
    enforce_limits(BigDecimal::new(
        to_unscaled(a, get_scale(a)) * to_unscaled(b, get_scale(b)),
        get_scale(a) + get_scale(b),
    ))
}

/// Returns the base-10,000 exponent and the value of the first non-zero group of four digits.
fn get_leading_group(number: &BigDecimal) -> (i64, BigInt) {
    let group_exponent =
        if number.is_zero() { 0 } else { number.order_of_magnitude().div_euclid(DIGITS_PER_GROUP) };
    (group_exponent, to_unscaled(number, -group_exponent * DIGITS_PER_GROUP).abs())
}

/// Returns the scale of an inexact result that has about `magnitude` integer digits.
fn get_inexact_scale(magnitude: i64, operands: &[&BigDecimal]) -> i64 {
    let scales = operands.iter().map(|operand| get_scale(operand));
    scales.fold(SIGNIFICANT_DIGITS - magnitude, i64::max).min(MAX_INEXACT_SCALE)
}

/// Returns `a / b`, truncated to `scale` decimal places.
fn divide_truncated(a: &BigDecimal, b: &BigDecimal, scale: i64) -> Result<BigDecimal> {
    let digits =
        to_unscaled(a, get_scale(b) + scale) / check_divisor(to_unscaled(b, get_scale(b)))?;
    Ok(BigDecimal::new(digits, scale))
}

/// Returns the square root of `number`, truncated to `scale` decimal places.
fn sqrt_truncated(number: &BigDecimal, scale: i64) -> BigDecimal {
    BigDecimal::new(to_unscaled(number, 2 * scale).sqrt(), scale)
}

pub fn divide(a: &BigDecimal, b: &BigDecimal) -> Result<BigDecimal> {
    let ((a_group_exponent, a_group), (b_group_exponent, b_group)) =
        (get_leading_group(a), get_leading_group(b));
    let group_exponent = a_group_exponent - b_group_exponent - i64::from(a_group <= b_group);
    let scale = get_inexact_scale(group_exponent * DIGITS_PER_GROUP, &[a, b]);
    enforce_limits(round(&divide_truncated(a, b, scale + 1)?, scale))
}

pub fn sqrt(number: &BigDecimal) -> Result<BigDecimal> {
    if number.is_negative() {
        return Err(no_real_result_error());
    }
    let scale =
        get_inexact_scale(get_leading_group(number).0 * DIGITS_PER_GROUP / 2 + 1, &[number]);
    Ok(round(&sqrt_truncated(number, scale + 1), scale))
}

pub fn power(base: &BigDecimal, exponent: &BigDecimal) -> Result<BigDecimal> {
    let integer_part = to_unscaled(exponent, 0).to_i32().ok_or_else(|| {
        Error::item("the exponent of a decimal must fit 32 bits; cast to double precision")
    })?;
    if base.is_negative() && !exponent.is_integer() {
        return Err(no_real_result_error());
    }
    if base.is_zero() && exponent.is_positive() && !exponent.is_integer() {
        return Ok(round(base, SIGNIFICANT_DIGITS));
    }
    let magnitude = estimate_power_magnitude(base, exponent);
    if magnitude > MAX_POWER_DIGITS {
        return Err(overflow_error());
    }
    if magnitude < -MAX_POWER_DIGITS {
        return Ok(round(&BigDecimal::zero(), MAX_INEXACT_SCALE));
    }
    let scale = get_inexact_scale(magnitude as i64, &[base, exponent]);
    let precision = (magnitude as i64 + scale).max(0) + GUARD_DIGITS;
    let multiply_rounded = |a: &BigDecimal, b: &BigDecimal| (a * b).with_prec(precision as u64);

    // Binary exponentiation: each bit of the exponent selects a repeated square, or square root, of the base.
    let mut result = BigDecimal::one();
    let (mut square, mut bits) = (base.clone(), integer_part.unsigned_abs());
    while bits > 0 {
        if bits % 2 == 1 {
            result = multiply_rounded(&result, &square);
        }
        (square, bits) = (multiply_rounded(&square, &square), bits / 2);
    }
    let (mut factor, mut fraction) =
        (base.clone(), (exponent - BigDecimal::from(integer_part)).abs());
    // Four bits give more precision than one decimal digit.
    for _ in 0..4 * precision {
        if fraction.is_zero() {
            break;
        }
        factor = sqrt_truncated(&factor, precision - factor.order_of_magnitude() / 2);
        fraction = fraction.double();
        if fraction >= 1 {
            result = multiply_rounded(&result, &factor);
            fraction -= 1;
        }
    }
    if exponent.is_negative() {
        result = divide_truncated(&BigDecimal::one(), &result, scale + GUARD_DIGITS)?;
    }
    Ok(round(&result, scale))
}

/// Returns PostgreSQL's estimate of `log10(base^exponent)`, which determines the result's scale.
fn estimate_power_magnitude(base: &BigDecimal, exponent: &BigDecimal) -> f64 {
    if base.is_zero() {
        return 0.0;
    }
    let as_float = |number: &BigDecimal| number.to_f64().unwrap_or(f64::NAN);
    let decimal_exponent = get_leading_group(base).0 * DIGITS_PER_GROUP;
    let (digits, scale) = base.abs().into_bigint_and_scale();
    let logarithm = as_float(&BigDecimal::new(digits, scale + decimal_exponent)).log10()
        + decimal_exponent as f64;
    if exponent.is_integer() || logarithm == 0.0 {
        return logarithm * as_float(exponent);
    }
    // For a fractional exponent PostgreSQL uses natural logarithms, rounded to eight digits.
    let natural_logarithm = logarithm * LN_10;
    let rounding_factor = 10f64.powi(8 - natural_logarithm.abs().log10() as i32);
    ((natural_logarithm * rounding_factor).round() * as_float(exponent)).round() / rounding_factor
        * LOG10_E
}
