//! Adaptive concurrency control: finds how many concurrent calls the API accepts.
//!
//! There is no limit until the error rate exceeds the baseline, which is the rate of random errors unrelated to load.
//! The limit is then reduced to below the concurrency at which the errors occurred. The reduction is also an
//! experiment: errors that continue at a low rate do not depend on load, so they become the baseline and the reduction
//! is reverted. After each stable sample window, a higher limit is tried. The increment doubles each time, until a
//! trial fails or the calls in flight stay well below the limit.
//!
//! Plain AIMD fails the simulation: it treats random errors as overload, and either leaves capacity unused or gets too
//! many calls rate-limited. In the comments below, a label in parentheses identifies the `simulation` tests that depend
//! on the value:
//!
//! - capacity: `the_limiter_finds_the_capacity_*` and `the_limiter_follows_the_capacity_up_and_down`
//! - rate: `the_limiter_finds_a_real_rate_below_the_configured_one`
//! - random_errors: `random_errors_and_a_slow_tail_do_not_slow_the_limiter`
//! - timeouts: `timeouts_that_occupy_the_server_fail_no_item`
//! - outage: `an_outage_preserves_the_capacity_estimate`
//! - any other label: the test in `simulation::concurrency` whose name starts with the label

use serde::{Deserialize, Serialize};

use super::Seconds;

/// The error rate that is tolerated on top of `baseline_error_rate`, so that isolated errors do not accumulate into an
/// alarm. It is half of the 3% of calls that may be rate-limited (capacity).
const TOLERATED_ERROR_RATE: f64 = 0.015;

/// The `excess_errors` threshold that ends the trial of a higher limit. The first error reaches it (capacity).
const TRIAL_ALARM_LEVEL: f64 = 1.0;

/// The `excess_errors` threshold that reduces the limit. Three errors in quick succession reach it (random_errors).
const ALARM_LEVEL: f64 = 2.2;

/// The `excess_errors` threshold that reduces the limit again while the errors may be random. Five errors reach it
/// (random_errors).
const EXPERIMENT_ALARM_LEVEL: f64 = 4.5;

/// Each alarm level is raised by `baseline_error_rate` times this call count (random_errors).
const BASELINE_ALARM_CALL_COUNT: f64 = 50.0;

/// The multipliers applied to the limit by consecutive reductions. The first reductions are small, to preserve
/// throughput (random_errors). Later ones are large, to reach a rate far below the configured one before the rate-limit
/// responses are classified as random errors (low_rate).
const REDUCTION_FACTORS: [f64; 4] = [0.85, 0.85, 0.7, 0.5];

/// An error rate above this value is classified as overload (low_rate), unless it continues with one call in flight
/// (heavy_noise).
const OVERLOAD_ERROR_RATE: f64 = 0.25;

/// After a reduction, errors are classified as random if the window has at least `MIN_RANDOM_ERROR_COUNT` errors and
/// `MIN_SAMPLE_CALL_COUNT` calls, and its error rate is at most `MAX_RANDOM_ERROR_RATE` above the baseline. Looser
/// values classify overload as random errors (capacity, timeouts).
const MIN_RANDOM_ERROR_COUNT: u32 = 2;
const MIN_SAMPLE_CALL_COUNT: u32 = 40;
const MAX_RANDOM_ERROR_RATE: f64 = 0.12;

/// Bounds `baseline_error_rate`, so that errors can still exceed it. No scenario depends on the value.
const MAX_BASELINE_ERROR_RATE: f64 = 0.5;

/// `baseline_error_rate` may rise to this multiple of its measurement, which comes from a small sample (random_errors).
const BASELINE_CEILING_FACTOR: f64 = 1.25;

/// `baseline_error_rate` is a moving average over about `BASELINE_WINDOW_CALL_COUNT` calls, in which one window has a
/// weight of at most `MAX_WINDOW_WEIGHT` (ended_noise).
const BASELINE_WINDOW_CALL_COUNT: f64 = 500.0;
const MAX_WINDOW_WEIGHT: f64 = 0.5;

/// The increase, as a fraction of the limit, when a reduction is reverted although a baseline was already known
/// (timeouts).
const REVERT_STEP_FRACTION: f64 = 0.5;

/// An experiment has stalled if no call starts for `STALL_DELAY + STALL_LATENCY_COUNT * latency` (random_errors).
/// Without the delay, the interval between two reports counts as a stall (capacity, rate).
const STALL_DELAY: Seconds = 0.25;
const STALL_LATENCY_COUNT: f64 = 1.5;

/// The number of responses required after a failed trial before the next trial. Each failed trial causes one or two
/// rate-limit responses (capacity).
const STABLE_WINDOW_RESPONSES: u32 = 100;

/// The number of responses required between two increases while no trial fails (rate).
const RAMP_UP_WINDOW_RESPONSES: u32 = 20;

/// Servers count calls by the second, so a shorter window does not test a rate (high_rate).
const MIN_WINDOW_DURATION: Seconds = 1.0;

/// A window ends after this time with any number of responses (ended_throttling).
const MAX_WINDOW_DURATION: Seconds = 60.0;

/// The maximum interval between two calls, which bounds the recovery time after throttling ends (ended_throttling).
const MAX_CALL_INTERVAL: Seconds = 10.0;

/// The minimum increase is the limit divided by `STEP_DIVISOR` (capacity), or by `FRACTIONAL_STEP_DIVISOR` if the limit
/// is below 1 (ended_throttling).
const STEP_DIVISOR: f64 = 20.0;
const FRACTIONAL_STEP_DIVISOR: f64 = 10.0;

/// Each increase is this multiple of the previous one (raised_capacity).
const STEP_GROWTH: f64 = 2.0;

/// The limit is removed once it reaches `(in_flight + UNUSED_LIMIT_MARGIN) * UNUSED_LIMIT_FACTOR`, so that it cannot
/// grow without bound in a long run. The margin prevents the removal of a small limit while few calls are in flight
/// (low_rate).
const UNUSED_LIMIT_FACTOR: f64 = 2.0;
const UNUSED_LIMIT_MARGIN: u32 = 4;

/// If `limit` is at least 1, calls are paced at `PACE_FACTOR * limit / latency` per second, so that pacing seldom
/// delays them (outage).
const PACE_FACTOR: f64 = 2.0;

/// `latency` is a moving average over `LATENCY_WINDOW_RESPONSE_COUNT` responses. Each sample is capped at
/// `MAX_LATENCY_FACTOR` times the current average (random_errors).
const LATENCY_WINDOW_RESPONSE_COUNT: f64 = 16.0;
const MAX_LATENCY_FACTOR: f64 = 3.0;

/// Lets the capped average rise from a measured latency of 0. No scenario depends on the value.
const MIN_LATENCY: Seconds = 1e-4;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AdaptiveConcurrency {
    /// The maximum number of concurrent calls. A value below 1 is a duty cycle: the fraction of time during which a
    /// single call is in flight.
    limit: Option<f64>,
    /// The limit of the latest stable window, which is restored after an outage (crashing_server).
    #[serde(rename = "proven")]
    stable_limit: Option<f64>,
    /// Whether `stable_limit` was restored, and has not completed a stable window since.
    #[serde(rename = "restored")]
    is_restored: bool,
    /// The latest increase of the limit, while it is on trial.
    step: Option<f64>,
    /// Whether the next increase requires `STABLE_WINDOW_RESPONSES` responses.
    #[serde(rename = "wary")]
    needs_full_window: bool,
    experiment: Option<Experiment>,
    /// Failures of calls that were sent before this time are ignored, since they predate the current limit.
    #[serde(rename = "last_cut")]
    last_reduced_at: Seconds,
    #[serde(rename = "last_sent")]
    last_sent_at: Seconds,
    /// The cumulative sum (CUSUM) of errors in excess of the baseline and tolerated rates, floored at 0.
    #[serde(rename = "excess")]
    excess_errors: f64,
    #[serde(rename = "spell")]
    window: SampleWindow,
    #[serde(rename = "noise")]
    baseline_error_rate: f64,
    /// The upper bound of `baseline_error_rate`, from its highest measurement, so that overload cannot inflate it.
    #[serde(rename = "noise_ceiling")]
    baseline_ceiling: f64,
    latency: Option<Seconds>,
}

/// The calls since the limit last changed or completed a stable window.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct SampleWindow {
    start: Seconds,
    #[serde(rename = "sent")]
    sent_count: u32,
    #[serde(rename = "answered")]
    response_count: u32,
    #[serde(rename = "failed")]
    failure_count: u32,
    /// `sent_count` at the first error. Errors may have a much higher or much lower latency than successes.
    sent_before_errors: u32,
}

/// A trial reduction of the limit, whose effect is not yet known.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Experiment {
    #[serde(rename = "cuts_before")]
    previous_reductions: usize,
    /// The error rate that caused the reduction, if that rate was low enough to be due to random errors.
    #[serde(rename = "maybe_noise")]
    candidate_baseline: Option<f64>,
}

/// The load on the API at this moment.
#[derive(Clone, Copy)]
pub struct Load {
    pub in_flight: u32,
    pub now: Seconds,
}

impl SampleWindow {
    fn error_rate(&self) -> f64 {
        f64::from(self.failure_count) / f64::from(self.sent_count.max(self.failure_count).max(1))
    }

    fn error_rate_since_first_error(&self) -> f64 {
        f64::from(self.failure_count)
            / f64::from((self.sent_count - self.sent_before_errors).max(self.failure_count))
    }
}

impl AdaptiveConcurrency {
    pub fn limit(&self) -> Option<f64> {
        self.limit
    }

    pub fn latency(&self) -> Option<Seconds> {
        self.latency
    }

    pub fn max_permits(&self) -> u32 {
        self.limit.map_or(u32::MAX, |limit| (limit as u32).max(1))
    }

    /// Returns the interval that spreads the permitted calls over their latency, for an API whose real limit is a rate.
    pub fn min_interval(&self) -> Seconds {
        let Some((limit, latency)) = self.limit.zip(self.latency) else { return 0.0 };
        (latency / if limit < 1.0 { limit } else { limit * PACE_FACTOR }).min(MAX_CALL_INTERVAL)
    }

    /// Returns whether one more error may raise an alarm, which needs a current count of the calls in flight
    /// (ended_noise).
    pub fn is_near_error_threshold(&self) -> bool {
        self.excess_errors > (self.compute_alarm_level() - 1.0).max(0.0)
    }

    pub fn record_call(&mut self, now: Seconds) {
        // Errors are compared with calls sent, not with responses, since errors often have a much lower latency.
        self.excess_errors =
            (self.excess_errors - self.baseline_error_rate - TOLERATED_ERROR_RATE).max(0.0);
        self.window.sent_count = self.window.sent_count.saturating_add(1);
        self.last_sent_at = now;
    }

    pub fn record_response(&mut self, sent_at: Seconds, latency: Seconds, load: Load) {
        let mean_latency = self.latency.unwrap_or(latency).max(MIN_LATENCY);
        self.latency = Some(
            mean_latency
                + (latency.min(mean_latency * MAX_LATENCY_FACTOR) - mean_latency)
                    / LATENCY_WINDOW_RESPONSE_COUNT,
        );
        if sent_at < self.window.start {
            return;
        }
        self.window.response_count += 1;
        self.detect_random_errors(load.now);
        let required_responses = match self.candidate_baseline() {
            Some(_) => STABLE_WINDOW_RESPONSES * (1 + self.window.failure_count),
            None if self.needs_full_window
                || self.window.error_rate() > self.baseline_error_rate + TOLERATED_ERROR_RATE =>
            {
                STABLE_WINDOW_RESPONSES
            }
            None => RAMP_UP_WINDOW_RESPONSES,
        };
        let elapsed = load.now - self.window.start;
        if elapsed >= MIN_WINDOW_DURATION
            && (self.window.response_count >= required_responses || elapsed >= MAX_WINDOW_DURATION)
        {
            self.end_stable_window(load);
        }
    }

    /// Records a failed call, and returns whether the limit was reduced. The limit can fall below 1 only if
    /// `is_rate_limited` is true.
    pub fn record_failure(&mut self, sent_at: Seconds, is_rate_limited: bool, load: Load) -> bool {
        if sent_at < self.last_reduced_at {
            return false;
        }
        if self.window.failure_count == 0 {
            self.window.sent_before_errors = self.window.sent_count;
        }
        self.window.failure_count += 1;
        self.excess_errors += 1.0;
        if self.detect_random_errors(load.now) || self.excess_errors < self.compute_alarm_level() {
            return false;
        }
        let previous_limit = self.limit.unwrap_or(f64::INFINITY);
        self.handle_alarm(previous_limit, is_rate_limited, load);
        (self.excess_errors, self.last_reduced_at) = (0.0, load.now);
        self.start_window(load.now);
        self.limit.is_some_and(|limit| limit < previous_limit)
    }

    /// Reverts a trial reduction of the limit if `in_flight` has reached the limit and no call was sent for
    /// `STALL_DELAY` plus `STALL_LATENCY_COUNT` latencies. The observed error rate becomes the baseline, since a low
    /// error rate costs less throughput than slow calls that hold every permit.
    pub fn detect_stall(&mut self, in_flight: u32, now: Seconds) {
        let timeout = self
            .latency
            .map_or(f64::INFINITY, |latency| STALL_DELAY + latency * STALL_LATENCY_COUNT);
        let is_stalled = in_flight >= self.max_permits()
            && now - self.last_sent_at.max(self.last_reduced_at) > timeout;
        if let Some(error_rate) = self.candidate_baseline().filter(|_| is_stalled) {
            self.update_baseline(error_rate);
        }
    }

    /// If a trial of a higher limit caused a `Retry-After`, postpones the next trial until `time` (retry_after).
    pub fn postpone_trial(&mut self, time: Seconds) {
        if self.step.is_some() {
            self.window.start = self.window.start.max(time);
        }
    }

    /// Restores `stable_limit` after an outage, unless the previous restoration caused this outage.
    pub fn restore_stable_limit(&mut self, now: Seconds) {
        let Self { stable_limit, latency, is_restored: false, .. } = *self else { return };
        *self = Self {
            limit: stable_limit,
            stable_limit,
            is_restored: true,
            latency,
            last_reduced_at: now,
            ..Self::default()
        };
        self.start_window(now);
    }

    fn candidate_baseline(&self) -> Option<f64> {
        self.experiment?.candidate_baseline
    }

    /// Ends the experiment if errors have continued at a low rate despite the reduction, and returns whether it did.
    fn detect_random_errors(&mut self, now: Seconds) -> bool {
        let Some(limit) = self.candidate_baseline().and(self.limit) else { return false };
        let error_rate = self.window.error_rate();
        if self.window.failure_count < MIN_RANDOM_ERROR_COUNT
            || self.window.sent_count < MIN_SAMPLE_CALL_COUNT
            || error_rate > MAX_RANDOM_ERROR_RATE + self.baseline_error_rate
        {
            return false;
        }
        let has_baseline = self.baseline_ceiling > 0.0;
        self.update_baseline(error_rate);
        // An alarm that the known baseline did not explain may still have been caused by load.
        if has_baseline {
            let step = limit * REVERT_STEP_FRACTION;
            self.raise_limit(limit, if limit < 1.0 { step } else { step.ceil() });
        }
        self.start_window(now);
        true
    }

    fn compute_alarm_level(&self) -> f64 {
        let base_level = match (self.step, self.candidate_baseline()) {
            (Some(_), _) => TRIAL_ALARM_LEVEL,
            (None, None) => ALARM_LEVEL,
            (None, Some(_)) => EXPERIMENT_ALARM_LEVEL,
        };
        base_level + self.baseline_error_rate * BASELINE_ALARM_CALL_COUNT
    }

    fn handle_alarm(&mut self, limit: f64, is_rate_limited: bool, load: Load) {
        if let Some(step) = self.step.take() {
            self.needs_full_window = true;
            self.limit = Some(round_limit(limit - step));
            return;
        }
        if !is_rate_limited && limit <= 1.0 && self.window.response_count > 0 {
            return self.update_baseline(self.window.error_rate());
        }
        let concurrency = f64::from(load.in_flight + 1);
        let min_limit = self
            .latency
            .filter(|_| is_rate_limited)
            .map_or(1.0, |latency| latency / MAX_CALL_INTERVAL);
        let previous_reductions =
            self.experiment.map_or(0, |experiment| experiment.previous_reductions + 1);
        let reduced_limit = concurrency.min(limit)
            * REDUCTION_FACTORS[previous_reductions.min(REDUCTION_FACTORS.len() - 1)];
        self.limit = Some(round_limit(reduced_limit.max(min_limit.min(1.0))));
        // Random errors also occur in bursts, so the first alarm is never taken as proof of overload.
        let is_low_error_rate = previous_reductions == 0
            || self.window.error_rate_since_first_error()
                < OVERLOAD_ERROR_RATE + self.baseline_error_rate;
        let candidate_baseline =
            is_low_error_rate.then_some(self.window.error_rate().min(MAX_RANDOM_ERROR_RATE));
        self.experiment = Some(Experiment { previous_reductions, candidate_baseline });
    }

    fn update_baseline(&mut self, error_rate: f64) {
        self.baseline_error_rate =
            error_rate.clamp(self.baseline_error_rate, MAX_BASELINE_ERROR_RATE);
        self.baseline_ceiling = self
            .baseline_ceiling
            .max(error_rate * BASELINE_CEILING_FACTOR)
            .min(MAX_BASELINE_ERROR_RATE);
        (self.limit, self.experiment, self.needs_full_window, self.excess_errors) =
            (None, None, false, 0.0);
    }

    fn end_stable_window(&mut self, load: Load) {
        let weight =
            (f64::from(self.window.sent_count) / BASELINE_WINDOW_CALL_COUNT).min(MAX_WINDOW_WEIGHT);
        self.baseline_error_rate = (self.baseline_error_rate
            + (self.window.error_rate() - self.baseline_error_rate) * weight)
            .min(self.baseline_ceiling.max(TOLERATED_ERROR_RATE));
        (self.stable_limit, self.is_restored, self.needs_full_window, self.experiment) =
            (self.limit, false, false, None);
        self.start_window(load.now);
        let Some(limit) = self.limit else { return };
        let step = compute_min_step(limit).max(self.step.unwrap_or(0.0) * STEP_GROWTH).min(limit);
        // A limit far above the concurrency that the rate and the demand can reach is removed.
        if limit < f64::from(load.in_flight + UNUSED_LIMIT_MARGIN) * UNUSED_LIMIT_FACTOR {
            self.raise_limit(limit, step);
        } else {
            (self.limit, self.step) = (None, None);
        }
    }

    fn raise_limit(&mut self, limit: f64, step: f64) {
        let raised_limit = round_limit(limit + step);
        (self.limit, self.step) = (Some(raised_limit), Some(raised_limit - limit));
    }

    fn start_window(&mut self, now: Seconds) {
        self.window = SampleWindow { start: self.window.start.max(now), ..SampleWindow::default() };
    }
}

fn round_limit(limit: f64) -> f64 {
    if limit < 1.0 { limit } else { limit.floor() }
}

fn compute_min_step(limit: f64) -> f64 {
    if limit < 1.0 { limit / FRACTIONAL_STEP_DIVISOR } else { (limit / STEP_DIVISOR).ceil() }
}
