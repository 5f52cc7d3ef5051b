"""What a fit takes over from an earlier result."""
