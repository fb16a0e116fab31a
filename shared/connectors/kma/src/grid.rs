//! KMA's grid, and the mapping from a row to its cell.

use std::f64::consts::FRAC_PI_4;

use chunkline_api_client::classifier::format_excerpt;
use chunkline_core::error::{Error, Result};
use chunkline_core::item::{Columns, Row, Type, Value, find_name};

/// The maximum coordinates. Grid coordinates start at 1.
const MAX_CELL: Cell = Cell { nx: 149, ny: 253 };

// The parameters of the spherical Lambert conformal conic projection, from KMA's API guide.
const EARTH_RADIUS_KM: f64 = 6371.00877;
const CELL_SIZE_KM: f64 = 5.0;
const STANDARD_PARALLELS: [f64; 2] = [30.0, 60.0];
const ORIGIN: Cell = Cell { nx: 43, ny: 136 };
const ORIGIN_LATITUDE: f64 = 38.0;
const ORIGIN_LONGITUDE: f64 = 126.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cell {
    pub nx: i64,
    pub ny: i64,
}

/// The indexes of a row's location fields: `nx` and `ny`, or latitude and longitude.
pub enum LocationFields {
    Cell([usize; 2]),
    Point([usize; 2]),
}

impl LocationFields {
    pub fn from_columns(columns: &Columns) -> Result<Self> {
        let find_column = |name| find_name(name, columns.names());
        for names in [["nx", "ny"], ["latitude", "longitude"], ["lat", "lon"], ["lat", "lng"]] {
            if let (Some(first), Some(second)) = (find_column(names[0])?, find_column(names[1])?) {
                let constructor = if names[0] == "nx" { Self::Cell } else { Self::Point };
                return Ok(constructor([first, second]));
            }
        }
        Err(Error::fatal(format!(
            "kma_forecast reads `nx` and `ny`, or `latitude` and `longitude`; the item has `{}`",
            Vec::from_iter(columns.names()).join("`, `")
        )))
    }

    pub fn get_cell(&self, row: &Row) -> Result<Cell> {
        match *self {
            Self::Cell([nx, ny]) => Ok(Cell {
                nx: parse_grid_coordinate("nx", &row[nx], MAX_CELL.nx)?,
                ny: parse_grid_coordinate("ny", &row[ny], MAX_CELL.ny)?,
            }),
            Self::Point([latitude, longitude]) => project_to_cell(
                parse_degrees("latitude", &row[latitude], 90.0)?,
                parse_degrees("longitude", &row[longitude], 180.0)?,
            ),
        }
    }
}

fn project_to_cell(latitude: f64, longitude: f64) -> Result<Cell> {
    let cos = |degrees: f64| degrees.to_radians().cos();
    let compute_tangent_term = |degrees: f64| (FRAC_PI_4 + degrees.to_radians() / 2.0).tan();
    let [south, north] = STANDARD_PARALLELS;
    let cone_constant = (cos(south) / cos(north)).ln()
        / (compute_tangent_term(north) / compute_tangent_term(south)).ln();
    let compute_radius = |latitude| {
        EARTH_RADIUS_KM / CELL_SIZE_KM * cos(south) / cone_constant
            * (compute_tangent_term(south) / compute_tangent_term(latitude)).powf(cone_constant)
    };
    let radius = compute_radius(latitude);
    let angle = cone_constant * (longitude - ORIGIN_LONGITUDE).to_radians();
    let nx = (ORIGIN.nx as f64 + radius * angle.sin()).round();
    let ny = (ORIGIN.ny as f64 + compute_radius(ORIGIN_LATITUDE) - radius * angle.cos()).round();
    if !is_within_grid(nx, MAX_CELL.nx) || !is_within_grid(ny, MAX_CELL.ny) {
        return Err(Error::item(format!(
            "latitude {latitude}, longitude {longitude} is outside KMA's grid, which covers Korea: \
             about 32 to 43 north and 124 to 132 east"
        )));
    }
    Ok(Cell { nx: nx as i64, ny: ny as i64 })
}

fn is_within_grid(coordinate: f64, max_coordinate: i64) -> bool {
    (1.0..=max_coordinate as f64).contains(&coordinate)
}

/// Rejects a fractional `value`, so that a latitude passed by mistake is not rounded to an arbitrary cell.
fn parse_grid_coordinate(name: &str, value: &Value, max_coordinate: i64) -> Result<i64> {
    let coordinate = convert_to_float(value).filter(|coordinate| {
        coordinate.fract() == 0.0 && is_within_grid(*coordinate, max_coordinate)
    });
    let format_requirement =
        || format!("a KMA grid coordinate must be an integer from 1 to {max_coordinate}");
    coordinate
        .map(|coordinate| coordinate as i64)
        .ok_or_else(|| build_invalid_value_error(name, value, format_requirement()))
}

fn parse_degrees(name: &str, value: &Value, max_degrees: f64) -> Result<f64> {
    let format_requirement =
        || format!("it must be in degrees, from -{max_degrees} to {max_degrees}");
    convert_to_float(value)
        .filter(|degrees| degrees.abs() <= max_degrees)
        .ok_or_else(|| build_invalid_value_error(name, value, format_requirement()))
}

fn convert_to_float(value: &Value) -> Option<f64> {
    match value.clone().convert(Type::Float) {
        Ok(Value::Float(number)) => Some(number),
        _ => None,
    }
}

fn build_invalid_value_error(name: &str, value: &Value, requirement: String) -> Error {
    Error::item(format!("{name} is {}, but {requirement}", format_excerpt(&value.to_string())))
}
