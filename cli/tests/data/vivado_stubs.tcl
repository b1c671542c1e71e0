# tclsh vivado_stubs.tcl SCRIPT SLACK: runs SCRIPT, printing Vivado's commands instead.
lassign $argv script slack

foreach command {
    create_project set_property current_fileset get_ips launch_runs wait_on_run get_runs open_run
    report_utilization report_timing_summary get_timing_paths write_bitstream current_design
    create_clock set_false_path set_max_delay get_clocks get_cells create_ip
} {
    proc $command args "puts \"$command \$args\""
}
proc get_ports {name} { puts "port $name" }
proc get_pins {names} { foreach name $names { puts "pin $name" } }
proc get_property {name object} { dict get [list PROGRESS 100% SLACK $::slack] $name }
proc add_files args {
    foreach file [lindex $args end] {
        if {![file isfile $file]} { error "no file $file" }
        if {[file extension $file] eq ".xdc"} { source $file }
    }
}
source $script
