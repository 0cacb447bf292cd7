//! One scrape's samples, gathered by name and written in Prometheus's text format.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType};

use nvmerail_proto::stats::Distribution;

#[derive(Clone, Default)]
pub struct Labels(Vec<LabelPair>);

impl Labels {
    pub fn and(&self, name: &str, value: impl ToString) -> Self {
        let mut pair = LabelPair::default();
        pair.set_name(name.to_owned());
        pair.set_value(value.to_string());
        Self([&self.0[..], &[pair]].concat())
    }
}

/// Names are given without their `nvmerail_`.
#[derive(Default)]
pub struct Sheet(BTreeMap<String, MetricFamily>);

impl Sheet {
    fn add(&mut self, (name, help, kind): (&str, &str, MetricType), labels: &Labels) -> &mut Metric {
        let family = self.0.entry(name.to_owned()).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("nvmerail_{name}"));
            family.set_help(help.to_owned());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(Metric::from_label(labels.0.clone()));
        family.mut_metric().last_mut().expect("one was just added")
    }

    /// A counter if its name ends in `_total`, and a gauge otherwise.
    pub fn number(&mut self, name: &str, help: &str, labels: &Labels, value: f64) {
        if name.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            self.add((name, help, MetricType::COUNTER), labels).set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            self.add((name, help, MetricType::GAUGE), labels).set_gauge(gauge);
        }
    }

    pub fn count(&mut self, name: &str, help: &str, labels: &Labels, value: impl Into<u64>) {
        self.number(name, help, labels, value.into() as f64);
    }

    pub fn histogram(&mut self, name: &str, help: &str, labels: &Labels, seconds: &Distribution) {
        let bucket = |(bound, count)| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(count);
            bucket
        };
        let mut histogram = Histogram::default();
        histogram.set_bucket(seconds.cumulative().map(bucket).collect());
        histogram.set_sample_count(seconds.count());
        histogram.set_sample_sum(seconds.sum_seconds);
        self.add((name, help, MetricType::HISTOGRAM), labels).set_histogram(histogram);
    }

    pub fn into_text(self) -> String {
        let families: Vec<_> = self.0.into_values().collect();
        TextEncoder::new().encode_to_string(&families).expect("every family has a name and a sample")
    }
}
