# Paths between the clocks of the U55C's top level. Read after the vendor's constraints.

set core_clock [get_clocks -of_objects [get_pins pcie/axi_aclk]]
set cmac_clocks [get_clocks -of_objects [get_pins {cmac0/gt_txusrclk2 cmac1/gt_txusrclk2}]]

# A bound, not a false path: a FIFO's pointer must arrive before the handshake that announces it.
set_max_delay -datapath_only -from $core_clock -to $cmac_clocks 3.0
set_max_delay -datapath_only -from $cmac_clocks -to $core_clock 3.0
set_false_path -from $core_clock -to [get_clocks sysclk]
set_property ASYNC_REG true [get_cells -hierarchical -filter {NAME =~ */stage?_reg}]
