//! Charts as SVG. They hold no text from a user or a drive: legends are the page's own.

use std::ops::Range;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

/// Okabe and Ito's colours, which most colour-blind readers can tell apart.
const PALETTE: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(40, 40, 40),
    RGBColor(190, 180, 40),
];
pub const GRID: RGBColor = RGBColor(228, 230, 234);
pub const FONT: (&str, u32) = ("sans-serif", 16);
pub const AXIS_HEIGHT: u32 = 44;
const MOST_TICKS: usize = 13;

pub type Drawn = Result<(), Box<dyn std::error::Error>>;

/// After the palette has run out, its colours come again, paler each time.
pub fn colour(index: usize) -> RGBColor {
    let RGBColor(red, green, blue) = PALETTE[index % PALETTE.len()];
    let paler = |level: u8| (0..index / PALETTE.len()).fold(level, |level, _| level + (255 - level) / 3);
    RGBColor(paler(red), paler(green), paler(blue))
}

pub fn svg(size: (u32, u32), draw: impl FnOnce(&DrawingArea<SVGBackend<'_>, Shift>) -> Drawn) -> String {
    let mut text = String::new();
    draw(&SVGBackend::with_string(&mut text, size).into_drawing_area()).expect("a string takes any drawing");
    text
}

pub fn extent(values: impl Iterator<Item = f64>) -> Range<f64> {
    values.fold(f64::INFINITY..f64::NEG_INFINITY, |range, value| range.start.min(value)..range.end.max(value))
}

/// Ticks lie at round numbers, so this is short, and no two are the same.
pub fn tick(value: f64) -> String {
    ((value * 1e9).round() / 1e9).to_string()
}

/// 1, 2, 5, 10 and so on, where their logarithms lie in `logs`. A wide range gets only the powers of ten.
fn round_values(logs: &Range<f64>) -> impl Iterator<Item = f64> {
    let digits: &[f64] = if logs.end - logs.start > 3.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
    let all = (0..12).flat_map(move |power| digits.iter().map(move |digit| digit * 10_f64.powi(power)));
    all.filter(|value| logs.contains(&value.log10()))
}

/// A line for each series, through its figures at the ticks. A `logarithmic` axis needs them above 0.
pub fn lines(
    (axis, ticks): (&str, &[String]),
    series: &[Vec<Option<f64>>],
    unit: &str,
    logarithmic: bool,
) -> String {
    let scale = |value: f64| if logarithmic { value.max(1e-3).log10() } else { value };
    let Range { start, end } = extent(series.iter().flatten().flatten().map(|&value| scale(value)));
    let heights = if logarithmic { start - 0.4..end + 0.4 } else { 0.0..(end * 1.08).max(1e-9) };
    svg((520, 300), |area| {
        let mut chart = ChartBuilder::on(area);
        chart.margin(8).x_label_area_size(AXIS_HEIGHT).y_label_area_size(68);
        let mut chart = chart.build_cartesian_2d(-0.5..ticks.len() as f64 - 0.5, heights.clone())?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh().max_light_lines(1).light_line_style(TRANSPARENT).bold_line_style(GRID);
        mesh.label_style(FONT).x_label_formatter(&|_| String::new()).set_all_tick_mark_size(0);
        mesh.y_labels(if logarithmic { 0 } else { 6 }).x_desc(axis).y_desc(unit);
        mesh.y_label_formatter(&|&value| tick(value) + "\u{a0}").draw()?;
        for value in round_values(&heights).filter(|_| logarithmic) {
            let across = [-0.5, ticks.len() as f64 - 0.5].map(|x| (x, value.log10()));
            chart.draw_series([PathElement::new(across, GRID)])?;
            let (x, y) = chart.backend_coord(&across[0]);
            let style = TextStyle::from(FONT).pos(Pos::new(HPos::Right, VPos::Center));
            area.draw_text(&value.to_string(), &style, (x - 4, y))?;
        }
        for (place, label) in ticks.iter().enumerate().step_by(ticks.len().div_ceil(MOST_TICKS).max(1)) {
            let (x, y) = chart.backend_coord(&(place as f64, heights.start));
            let style = TextStyle::from(FONT).pos(Pos::new(HPos::Center, VPos::Top));
            area.draw_text(label, &style, (x, y + 6))?;
        }
        for (index, figures) in series.iter().enumerate() {
            let points: Vec<_> = figures
                .iter()
                .enumerate()
                .map(|(place, &value)| Some((place as f64, scale(value?))))
                .collect();
            // A line across a gap would show figures that nobody measured.
            for stretch in points.split(Option::is_none).filter(|stretch| !stretch.is_empty()) {
                let style = colour(index).filled().stroke_width(2);
                chart.draw_series(LineSeries::new(stretch.iter().flatten().copied(), style).point_size(3))?;
            }
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_breaks_where_a_figure_is_missing() {
        let ticks = ["a", "b", "c", "d", "e"].map(str::to_owned);
        let strokes = |middle| {
            let figures = vec![Some(1.0), Some(2.0), middle, Some(4.0), Some(5.0)];
            let chart = lines(("x", &ticks), &[figures], "y", false);
            chart.lines().filter(|line| line.contains("<polyline") && line.contains("#0072B2")).count()
        };
        assert_eq!([Some(3.0), None].map(strokes), [1, 2]);
    }
}
