from loadgen.report.study.terminal import print_study as print_study
