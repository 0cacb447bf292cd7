//! The page's charts, as SVG. Their legends and row labels are the page's own text.

use std::ops::Range;

use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::tools::compare::statistics::{Estimate, Verdict};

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
const GRID: RGBColor = RGBColor(228, 230, 234);
const UNSURE: RGBColor = RGBColor(150, 155, 162);
const FONT: (&str, u32) = ("sans-serif", 16);
const ROW_HEIGHT: u32 = 22;
const AXIS_HEIGHT: u32 = 44;
/// Of a label's character, at most.
const CHARACTER_WIDTH: usize = 7;

type Drawn = Result<(), Box<dyn std::error::Error>>;

/// After the palette has run out, its colours come again, paler each time.
pub fn colour(index: usize) -> RGBColor {
    let RGBColor(red, green, blue) = PALETTE[index % PALETTE.len()];
    let paler = |level: u8| (0..index / PALETTE.len()).fold(level, |level, _| level + (255 - level) / 3);
    RGBColor(paler(red), paler(green), paler(blue))
}

fn svg(size: (u32, u32), draw: impl FnOnce(&DrawingArea<SVGBackend<'_>, Shift>) -> Drawn) -> String {
    let mut text = String::new();
    draw(&SVGBackend::with_string(&mut text, size).into_drawing_area()).expect("a string takes any drawing");
    text
}

fn extent(values: impl Iterator<Item = f64>) -> Range<f64> {
    values.fold(f64::INFINITY..f64::NEG_INFINITY, |range, value| range.start.min(value)..range.end.max(value))
}

/// Ticks lie at round numbers, so this is short, and no two are the same.
fn tick(value: f64) -> String {
    ((value * 1e9).round() / 1e9).to_string()
}

/// 1, 2, 5, 10 and so on, where their logarithms lie in `logs`. A wide range gets only the powers of ten.
fn round_values(logs: &Range<f64>) -> impl Iterator<Item = f64> {
    let digits: &[f64] = if logs.end - logs.start > 3.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
    let all = (0..12).flat_map(move |power| digits.iter().map(move |digit| digit * 10_f64.powi(power)));
    all.filter(|value| logs.contains(&value.log10()))
}

/// A line for each arm, through its figures at these depths. A `logarithmic` axis needs them above 0.
pub fn against_depth(depths: &[usize], arms: &[Vec<Option<f64>>], unit: &str, logarithmic: bool) -> String {
    let scale = |value: f64| if logarithmic { value.max(1e-3).log10() } else { value };
    let Range { start, end } = extent(arms.iter().flatten().flatten().map(|&value| scale(value)));
    let heights = if logarithmic { start - 0.4..end + 0.4 } else { 0.0..(end * 1.08).max(1e-9) };
    svg((520, 300), |area| {
        let mut chart = ChartBuilder::on(area);
        chart.margin(8).x_label_area_size(AXIS_HEIGHT).y_label_area_size(68);
        let mut chart = chart.build_cartesian_2d(-0.5..depths.len() as f64 - 0.5, heights.clone())?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh().max_light_lines(1).light_line_style(TRANSPARENT).bold_line_style(GRID);
        mesh.label_style(FONT).x_label_formatter(&|_| String::new()).set_all_tick_mark_size(0);
        mesh.y_labels(if logarithmic { 0 } else { 6 }).x_desc("depth").y_desc(unit);
        mesh.y_label_formatter(&|&value| tick(value) + "\u{a0}").draw()?;
        for value in round_values(&heights).filter(|_| logarithmic) {
            let across = [-0.5, depths.len() as f64 - 0.5].map(|x| (x, value.log10()));
            chart.draw_series([PathElement::new(across, GRID)])?;
            let (x, y) = chart.backend_coord(&across[0]);
            let style = TextStyle::from(FONT).pos(Pos::new(HPos::Right, VPos::Center));
            area.draw_text(&value.to_string(), &style, (x - 4, y))?;
        }
        for (place, depth) in depths.iter().enumerate() {
            let (x, y) = chart.backend_coord(&(place as f64, heights.start));
            let style = TextStyle::from(FONT).pos(Pos::new(HPos::Center, VPos::Top));
            area.draw_text(&depth.to_string(), &style, (x, y + 6))?;
        }
        for (index, figures) in arms.iter().enumerate() {
            let points =
                figures.iter().enumerate().filter_map(|(place, &value)| Some((place as f64, scale(value?))));
            chart
                .draw_series(LineSeries::new(points, colour(index).filled().stroke_width(2)).point_size(3))?;
        }
        Ok(())
    })
}

type Rows<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

/// A chart with a labelled row at each of the heights 0, -1, -2 and so on.
fn rows(
    labels: &[&str],
    across: Range<f64>,
    axis: (&str, &dyn Fn(&f64) -> String),
    draw: impl FnOnce(&mut Rows<'_, '_>) -> Drawn,
) -> String {
    let widest = labels.iter().map(|label| label.chars().count()).max().unwrap_or(0);
    let (margin, count): (u32, u32) =
        (crate::limits::narrow(widest * CHARACTER_WIDTH + 16), crate::limits::narrow(labels.len()));
    svg((1060, count * ROW_HEIGHT + AXIS_HEIGHT + 8), |area| {
        let mut chart = ChartBuilder::on(area);
        chart.margin_left(margin).margin_right(24).margin_top(8).x_label_area_size(AXIS_HEIGHT);
        let mut chart = chart.build_cartesian_2d(across.clone(), 0.5 - f64::from(count)..0.5)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_y_mesh()
            .max_light_lines(1)
            .light_line_style(TRANSPARENT)
            .bold_line_style(GRID)
            .label_style(FONT);
        mesh.x_desc(axis.0).x_label_formatter(axis.1).draw()?;
        for (row, label) in labels.iter().enumerate() {
            let (x, y) = chart.backend_coord(&(across.start, -(row as f64)));
            area.draw_text(
                label,
                &TextStyle::from(FONT).pos(Pos::new(HPos::Right, VPos::Center)),
                (x - 8, y),
            )?;
        }
        draw(&mut chart)
    })
}

/// On a logarithmic axis, so that half and twice lie equally far from 1. A wide interval runs off it.
pub fn intervals(estimates: &[(String, Estimate)], unit: &str) -> String {
    let centres = extent(estimates.iter().map(|(_, found)| found.ratio.log2()).chain([0.0]));
    let ends = extent(estimates.iter().flat_map(|(_, found)| [found.low.log2(), found.high.log2(), 0.0]));
    let across = ends.start.max(centres.start - 1.0) - 0.05..ends.end.min(centres.end + 1.0) + 0.05;
    let labels: Vec<_> = estimates.iter().map(|(label, _)| label.as_str()).collect();
    let decimals = if across.end - across.start < 0.5 { 3 } else { 2 };
    rows(&labels, across.clone(), (unit, &|log| format!("{:.decimals$}x", log.exp2())), |chart| {
        chart.draw_series([PathElement::new([(0.0, 0.5), (0.0, 0.5 - labels.len() as f64)], BLACK)])?;
        for (row, (_, found)) in estimates.iter().enumerate() {
            let at = |ratio: f64| (ratio.log2().clamp(across.start, across.end), -(row as f64));
            let colour = if found.verdict == Verdict::Inconclusive { UNSURE } else { colour(0) };
            chart.draw_series([PathElement::new([at(found.low), at(found.high)], colour.stroke_width(3))])?;
            chart.draw_series([Circle::new(at(found.ratio), 5, colour.filled())])?;
        }
        Ok(())
    })
}

/// A bar for each row, with its parts in the palette's order.
pub fn stacks(bars: &[(String, Vec<f64>)], unit: &str) -> String {
    let longest = extent(bars.iter().map(|(_, parts)| parts.iter().sum())).end;
    let labels: Vec<_> = bars.iter().map(|(label, _)| label.as_str()).collect();
    rows(&labels, 0.0..(longest * 1.03).max(1e-9), (unit, &|&value| tick(value)), |chart| {
        for (row, (_, parts)) in bars.iter().enumerate() {
            let (height, mut end) = (-(row as f64), 0.0);
            chart.draw_series(parts.iter().enumerate().map(|(index, part)| {
                end += part;
                Rectangle::new([(end - part, height + 0.36), (end, height - 0.36)], colour(index).filled())
            }))?;
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_single_point_a_zero_or_a_boundless_interval_still_makes_a_chart() {
        let mut charts = Vec::new();
        for (value, logarithmic) in
            [0.0, 1.0, 1e12].into_iter().flat_map(|value| [(value, false), (value, true)])
        {
            charts.push(against_depth(&[1], &[vec![Some(value)], vec![None]], "unit", logarithmic));
            charts.push(stacks(&[("row".to_owned(), vec![value, 0.0])], "unit"));
        }
        for pairs in [[(1.0, 1.0); 2], [(1.0, 1e-30), (1.0, 1e30)]] {
            charts.push(intervals(&[("row".to_owned(), Estimate::of(pairs).unwrap())], "unit"));
        }
        assert!(charts.iter().all(|chart| chart.contains("unit") && !chart.contains("NaN")));
    }
}
