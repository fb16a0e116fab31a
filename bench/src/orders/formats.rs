//! The same orders in each source format.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use chrono::{Days, NaiveDate, NaiveTime};
use mongodb::bson::{DateTime, Decimal128, Document, doc};

pub const COLUMNS: [&str; 5] = ["id", "customer", "zip", "amount", "ordered_on"];

pub struct Order {
    id: u64,
    customer: String,
    zip: String,
    amount: String,
    ordered_on: NaiveDate,
}

pub fn generate_orders(count: u64) -> impl Iterator<Item = Order> {
    let first_day = NaiveDate::from_ymd_opt(2024, 1, 1).unwrap();
    (1..=count).map(move |id| {
        let hash = id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20;
        Order {
            id,
            customer: format!("Customer {hash:x}"),
            zip: format!("{:05}", hash % 100_000),
            amount: format!("{}.{:02}", 1 + hash % 9999, hash % 97),
            ordered_on: first_day + Days::new(hash % 1000),
        }
    })
}

pub fn write_csv(path: &Path, count: u64) {
    let format_line = |Order { id, customer, zip, amount, ordered_on }| {
        format!("{id},{customer},{zip},{amount},{ordered_on}")
    };
    write_lines(
        path,
        [COLUMNS.join(",")].into_iter().chain(generate_orders(count).map(format_line)),
    );
}

pub fn write_json_lines(path: &Path, count: u64) {
    let format_line = |Order { id, customer, zip, amount, ordered_on }| {
        format!(
            r#"{{"id":{id},"customer":"{customer}","zip":"{zip}","amount":{amount},"ordered_on":"{ordered_on}"}}"#
        )
    };
    write_lines(path, generate_orders(count).map(format_line));
}

fn write_lines(path: &Path, lines: impl Iterator<Item = String>) {
    let mut file = BufWriter::new(File::create(path).unwrap());
    lines.for_each(|line| writeln!(file, "{line}").unwrap());
    // Otherwise the kernel would flush the file during a measurement.
    file.into_inner().unwrap().sync_all().unwrap();
}

pub fn to_document(Order { id, customer, zip, amount, ordered_on }: Order) -> Document {
    let midnight = ordered_on.and_time(NaiveTime::MIN).and_utc().timestamp_millis();
    doc! {
        "_id": id.cast_signed(),
        "customer": customer,
        "zip": zip,
        "amount": amount.parse::<Decimal128>().unwrap(),
        "ordered_on": DateTime::from_millis(midnight),
    }
}
