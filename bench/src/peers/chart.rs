//! The copy job's times as a bar chart.

const WIDTH: usize = 680;
const HEADER_HEIGHT: usize = 70;
const ROW_HEIGHT: usize = 28;
/// The x coordinate at which the bars start. Their labels are to the left of it.
const AXIS_X: f64 = 270.0;
const MAX_BAR_WIDTH: f64 = 340.0;

/// A page's theme may differ from the browser's, so the chart draws its own background.
const STYLE: &str = "
    svg { --paper: #ffffff; --edge: #d1d9e0; --ink: #1f2328; --faint: #59636e; --ours: #0969da; --peer: #afb8c1 }
    @media (prefers-color-scheme: dark) {
      svg { --paper: #0d1117; --edge: #3d444d; --ink: #f0f6fc; --faint: #9198a1; --ours: #4493f8; --peer: #59636e }
    }
    text { font: 13px system-ui, sans-serif; fill: var(--ink) }
    .paper { fill: var(--paper); stroke: var(--edge) }
    .title { font-size: 16px; font-weight: 600 }
    .note { fill: var(--faint) }
    .ours text { font-weight: 600 }
    .ours rect { fill: var(--ours) }
    .peer rect { fill: var(--peer) }
    .database rect { fill: none; stroke: var(--faint) }
  ";

pub struct Bar {
    pub label: String,
    pub seconds: f64,
    pub kind: BarKind,
}

pub enum BarKind {
    Chunkline,
    Peer,
    Database,
}

/// Returns an SVG document with `bars` sorted by time, shortest at the top.
pub fn render_chart(row_count: u64, mut bars: Vec<Bar>) -> String {
    bars.sort_by(|left, right| left.seconds.total_cmp(&right.seconds));
    let max_seconds = bars[bars.len() - 1].seconds;
    let height = HEADER_HEIGHT + ROW_HEIGHT * bars.len() + 12;
    let lines: String =
        bars.iter().enumerate().map(|(index, bar)| render_bar(index, bar, max_seconds)).collect();
    let title = format!("Seconds to copy {} rows", format_with_commas(row_count));
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img">
  <title>{title}</title>
  <style>{STYLE}</style>
  <rect class="paper" x="0.5" y="0.5" width="{}" height="{}" rx="6"/>
  <text class="title" x="20" y="30">{title}</text>
  <text class="note" x="20" y="50">Shorter is better. Chunkline’s times include its start-up; the peers’ leave theirs out.</text>
{lines}</svg>
"#,
        WIDTH - 1,
        height - 1,
    )
}

fn render_bar(index: usize, Bar { label, seconds, kind }: &Bar, max_seconds: f64) -> String {
    let class = match kind {
        BarKind::Chunkline => "ours",
        BarKind::Peer => "peer",
        BarKind::Database => "database",
    };
    let (top, length) = (HEADER_HEIGHT + ROW_HEIGHT * index, MAX_BAR_WIDTH * seconds / max_seconds);
    format!(
        r#"  <g class="{class}" transform="translate({AXIS_X} {top})">
    <text x="-10" y="14" text-anchor="end">{label}</text>
    <rect width="{length:.1}" height="19" rx="2"/>
    <text x="{:.1}" y="14">{seconds:.2}</text>
  </g>
"#,
        length + 8.0
    )
}

fn format_with_commas(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", format_with_commas(thousands), number % 1000),
    }
}
