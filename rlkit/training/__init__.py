"""What every algorithm's training needs: the loop and its parts, samples_data, and schedules."""
